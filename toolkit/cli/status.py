"""`toolkit status`."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from toolkit.cli.common import JsonOption, RunArgument
from toolkit.cli.status_text import describe, describe_briefly

WatchOption = Annotated[
    bool, typer.Option("--watch", help="Follow the run for as long as it is queued or running. Ctrl-C leaves it be.")
]


def status(run: RunArgument, as_json: JsonOption = False, watch: WatchOption = False) -> None:
    """Show a run's state and progress."""
    from toolkit.runs.folder import RunFolder
    from toolkit.workflows.watch import follow, look

    folder, screen = RunFolder(run, "RUN"), Console()
    sights = follow(folder) if watch else [look(folder)]
    with suppress(KeyboardInterrupt):
        if as_json:
            for sight in sights:
                print(json.dumps(sight), flush=True)
        elif watch and screen.is_interactive:
            with Live(console=screen, auto_refresh=False) as live:
                for sight in sights:
                    live.update(Text(describe(sight)), refresh=True)
        else:
            _print_plainly(sights)


def _print_plainly(sights: Iterable[dict[str, Any]]) -> None:
    """Everything once, and then a line for each change."""
    before = None
    for sight in sights:
        if before is None:
            print(describe(sight), flush=True)
        else:
            for warning in sight["warnings"]:
                if warning not in before["warnings"]:
                    print(f"warning: {warning}", flush=True)
            if (line := describe_briefly(sight)) != describe_briefly(before):
                print(line, flush=True)
        before = sight
