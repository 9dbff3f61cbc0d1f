"""The `toolkit` command. Heavy imports happen inside a command, so that help and recipe errors come at once."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from toolkit.cli import (
    accelerate_config,
    check,
    evaluate,
    export,
    init,
    prepare,
    preview,
    push,
    record_job,
    report,
    sample,
    shell,
    status,
    stop,
    submit,
    tpu,
    train,
)
from toolkit.console import console
from toolkit.errors import ToolkitError
from toolkit.storage import without_secrets
from toolkit.upstream.startup import calm_libraries


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"toolkit {version('trainer-toolkit')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Pretrain and fine-tune language models from YAML recipes.",
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    commands: dict[str, Callable[..., None]] = {
        "train": train.train,
        "check": check.check,
        "prepare": prepare.prepare,
        "preview": preview.preview,
        "accelerate-config": accelerate_config.accelerate_config,
        "submit": submit.submit,
        "shell": shell.shell,
        "status": status.status,
        "stop": stop.stop,
        "report": report.report,
        "eval": evaluate.evaluate,
        "sample": sample.sample,
        "export": export.export,
        "push": push.push,
        "init": init.init,
    }
    for name, command in commands.items():
        app.command(name)(command)
    app.add_typer(tpu.app, name="tpu")
    # Job scripts and `submit` run these in a site's environment.
    app.command("record-job", hidden=True)(record_job.record_job)
    app.command("site-task", hidden=True)(submit.site_task)
    return app


def main() -> None:
    calm_libraries()
    try:
        build_app()(prog_name="toolkit")
    except ToolkitError as error:
        console.print(f"error: {without_secrets(str(error))}", style="red")
        sys.exit(error.exit_status)
