"""The `toolkit` command. Heavy imports happen inside a command, so that help and recipe errors come at once."""

import sys

import typer

from toolkit.cli import accelerate_config, prepare, preview, sample, status, stop, train
from toolkit.console import console
from toolkit.errors import ToolkitError
from toolkit.storage import without_secrets
from toolkit.upstream.startup import calm_libraries


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Pretrain and fine-tune language models from YAML recipes.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (
        train.train,
        prepare.prepare,
        preview.preview,
        accelerate_config.accelerate_config,
        status.status,
        stop.stop,
        sample.sample,
    ):
        app.command()(command)
    return app


def main() -> None:
    calm_libraries()
    try:
        build_app()(prog_name="toolkit")
    except ToolkitError as error:
        console.print(f"error: {without_secrets(str(error))}", style="red")
        sys.exit(error.exit_status)
