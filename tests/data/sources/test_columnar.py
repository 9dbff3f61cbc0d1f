import datetime
import gzip

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.sources import items, refusal, rows, texts, written

RECORDS = [{"text": f"{number:03}", "turns": [{"role": "user", "content": "é"}]} for number in range(200)]


def save(path, layout, table):
    writers = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_stream, "feather": pa.ipc.new_file}
    with writers[layout](str(path / f"a.{layout}"), table.schema) as writer:
        writer.write_table(table)
    return path / f"a.{layout}"


@pytest.fixture(params=["parquet", "arrow", "feather"])
def file(request, tmp_path):
    return save(tmp_path, request.param, pa.Table.from_pylist(RECORDS))


def test_rows_come_back_in_order(file):
    assert rows(file) == RECORDS
    assert items(file)[-1].place == f"{file}, row 200"


def test_a_compressed_file_is_read(file):
    assert rows(written(file.with_name(f"{file.name}.gz"), gzip.compress(file.read_bytes()))) == RECORDS


def test_a_truncated_file_is_refused(file):
    assert "truncated" in refusal(written(file, file.read_bytes()[:-100])).remedy


def test_typed_cells_read_as_they_were_entered(tmp_path):
    table = pa.table({"a": pa.array([1.1], pa.float32()), "b": [datetime.date(2024, 1, 2)], "c": [7]})
    [row] = rows(save(tmp_path, "parquet", table))
    assert [str(cell) for cell in row.values()] == ["1.1", "2024-01-02", "7"]


def test_json_cells_of_a_saved_data_set_are_decoded(tmp_path):
    records = [{"messages": [{"role": "user", "content": "42"}, {"role": "assistant", "tool_calls": [{"n": 1}]}]}]
    dataset = datasets.Dataset.from_list(records, datasets.Features(messages=datasets.List(datasets.Json())))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert rows(tmp_path / "saved") == rows(tmp_path / "a.parquet") == records


def test_a_saved_data_set_gives_its_own_shards_only(tmp_path):
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "part1", num_shards=3)
    datasets.load_from_disk(tmp_path / "part1").map(lambda row: row)  # Leaves a cache file beside the shards.
    assert rows(tmp_path / "part1") == rows(tmp_path / "part*") == RECORDS
    assert refusal(tmp_path / "part1", split="train").place == "data.train[0].split"


def test_a_saved_dict_gives_the_split_that_suits_the_place(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "extra")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert texts(tmp_path) == ["train"]
    assert texts(tmp_path, place="data.validation[0]") == ["validation"]
    assert texts(tmp_path, split="extra") == ["extra"]
    assert "train, validation, extra" in refusal(tmp_path, split="tset").remedy
