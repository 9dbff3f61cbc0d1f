"""Messages for people. They go to standard error, so that standard output holds results alone."""

from rich.console import Console

# Markup is off because messages quote the user's paths and text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"warning: {message}", style="yellow")
