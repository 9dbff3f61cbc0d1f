import json

import pytest

from toolkit.runs import metrics
from toolkit.runs.folder import RunFolder
from toolkit.runs.metrics import MetricsLog, newest_first

ENTRIES = [{"step": step, key: 1 / step} for step in range(1, 6) for key in ("loss", "eval_loss")]


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@pytest.mark.parametrize("last_step", [0, 3, 5])
def test_the_log_goes_on_after_the_checkpoint_whatever_a_crash_left(folder, last_step):
    folder.write("metrics.jsonl", lines(ENTRIES) + b'\0\0\0\n{"step": 6, "lo')
    log = MetricsLog(folder, last_step)
    added = [{"step": last_step + 1}, {"step": last_step + 2}]
    for entry in added:
        log.append(entry)
        log.flush(durable=True)
    assert folder.read("metrics.jsonl") == lines([*ENTRIES[: 2 * last_step], *added])


@pytest.mark.parametrize("block", [1, 7, 25, 26, 1000])
def test_lines_are_found_across_the_blocks_that_are_read(tmp_path, monkeypatch, block):
    monkeypatch.setattr(metrics, "_BLOCK_BYTES", block)
    (tmp_path / "metrics.jsonl").write_bytes(lines(ENTRIES) + b'{"step": 6}')
    expected = [(entry, len(lines(ENTRIES[:count]))) for count, entry in enumerate(ENTRIES, 1)]
    assert list(newest_first(RunFolder(str(tmp_path)))) == expected[::-1]


def test_continuing_a_long_log_reads_only_its_end(tmp_path, monkeypatch):
    (path := tmp_path / "metrics.jsonl").write_bytes(lines({"step": step} for step in range(1, 100_001)))
    folder, sizes = RunFolder(str(tmp_path)), []
    read = folder.read
    monkeypatch.setattr(folder, "read", lambda *where: sizes.append(len(found := read(*where))) or found)
    MetricsLog(folder, 99_990)
    assert path.read_bytes().endswith(b'{"step": 99990}\n')
    assert sum(sizes) < path.stat().st_size / 10
