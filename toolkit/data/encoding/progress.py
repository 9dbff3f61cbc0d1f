"""How far tokenising has come: a live line on a terminal, and a plain line now and then in a log."""

import time

from rich.live import Live
from rich.text import Text

from toolkit.console import console, say
from toolkit.data.summary import counted

_LOG_SECONDS = 10.0
_TERMINAL_SECONDS = 0.2


class Progress:
    """Silent until there is something to tokenise."""

    def __init__(self, sizes: list[int | None]) -> None:
        self._files = len(sizes)
        self._bytes = sum(size or 0 for size in sizes)
        self._files_done = self._tokens = 0
        self._started: float | None = None
        self._shown = 0.0
        # Refreshed by hand, since workers are forked and a thread of rich's might hold a lock just then.
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def start(self) -> None:
        if self._started is None:
            self._started = self._shown = time.monotonic()
            size = f" ({self._bytes / 1e6:,.1f} MB)" if self._bytes >= 1e5 else ""
            say(f"Tokenising {counted(self._files, 'file')}{size}.")
            if console.is_terminal:
                self._live.start()

    def advance(self, tokens: int = 0, files: int = 0) -> None:
        self._tokens += tokens
        self._files_done += files
        now = time.monotonic()
        if self._started is None or now - self._shown < (_TERMINAL_SECONDS if console.is_terminal else _LOG_SECONDS):
            return
        self._shown = now
        line = (
            f"{self._files_done:,} of {counted(self._files, 'file')} done, {self._tokens:,} tokens, "
            f"{self._tokens / (now - self._started):,.0f} tokens/s"
        )
        if console.is_terminal:
            self._live.update(Text(line), refresh=True)
        else:
            say(line)

    def close(self) -> None:
        self._live.stop()
