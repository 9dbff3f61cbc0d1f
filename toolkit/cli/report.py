"""`toolkit report`."""

from typing import Annotated

import typer

from toolkit.console import say


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Each run's output_dir, a folder or URL.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = "report.html",
) -> None:
    """Write one HTML page that shows and compares runs, and opens offline."""
    from toolkit.runs.report import write_report

    size = write_report(runs, output)
    say(f"The report is in {output} ({size / 1e6:.1f} MB).")
