"""Why a run failed. Only the first rank writes the record, and of another's failure it sees a closed connection."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolkit.runs.folder import PARTIAL, RunFolder
from toolkit.runs.lease import is_held
from toolkit.runs.patience import describe
from toolkit.runs.record import read_record, write_record

_NOTE = f"{PARTIAL}cause"
_LOST_PEER = re.compile(
    r"\bDist(Network|Store)Error|gloo/transport|by (remote )?peer|remote process exited|NCCL communicator was aborted"
)


def is_lost_peer(text: str) -> bool:
    """Whether an error's text tells of a mere consequence of another process's failure."""
    return _LOST_PEER.search(text) is not None


@contextmanager
def telling_cause(folder: RunFolder, rank: int) -> Iterator[None]:
    """Leaves a rank's failure for the first rank to record."""
    try:
        yield
    except Exception as error:
        with suppress(Exception):  # The store's own trouble must not hide the failure.
            if rank != 0 and not _is_echo(error) and is_held(folder):
                folder.write(_NOTE, f"rank {rank}: {describe(error)}".encode(errors="backslashreplace"))
        raise


def reason_for(folder: RunFolder, failure: BaseException) -> str:
    """What the first rank records when it ends with `failure`."""
    if not _is_echo(failure):
        return describe(failure)
    note = folder.read(_NOTE)
    folder.remove(_NOTE)
    return note.decode() if note else "another process was killed or lost; the launcher's output may say why"


def correct_reason(folder: RunFolder, reason: str, *, since: str) -> None:
    """For a launcher, which alone learns how a killed worker ended. An attempt from before `since` is left alone."""
    record = read_record(folder)
    if (
        record
        and record.state in ("running", "failed")
        and record.attempts[-1].started >= since
        and not is_held(folder)
    ):
        write_record(folder, record.model_copy(update={"state": "failed", "reason": reason}))


def _is_echo(error: BaseException) -> bool:
    return is_lost_peer(f"{error!r} {error.__cause__!r}")
