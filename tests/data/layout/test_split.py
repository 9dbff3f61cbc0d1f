import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.preparing import (
    PROSE,
    assert_counts_match,
    document,
    exchange,
    exchanges,
    joined,
    passages,
    prepared,
    segments,
    tokenizer,
    write_jsonl,
)
from toolkit.errors import InputError


def sides(train, **settings):
    """The documents of each side."""
    data = prepared(train, sequence_length=512, packing=False, **settings)
    return [[tuple(row.input_ids) for row in rows] for rows in (data.train, data.validation)]


def test_a_share_divides_whole_examples_and_keeps_copies_together(tmp_path):
    texts = passages(600)
    files = [write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "b.jsonl", texts[:200])]
    train, validation = sides(files, validation=0.25)
    assert sorted(train + validation) == sorted(tuple(document(text)) for text in texts + texts[:200])
    assert not set(train) & set(validation)
    assert 110 < len(set(validation)) < 190


def test_an_example_keeps_its_side_when_data_is_added_or_reordered_but_not_under_another_seed(tmp_path):
    texts = passages(200)
    few, many = write_jsonl(tmp_path / "a.jsonl", texts[:100]), write_jsonl(tmp_path / "b.jsonl", texts[::-1])
    held_out = set(sides(few, validation=0.3)[1])
    assert set(sides(many, validation=0.3)[1]) & {tuple(document(text)) for text in texts[:100]} == held_out
    assert set(sides(few, validation=0.3, seed=1)[1]) != held_out


@pytest.mark.parametrize("share", [1e-9, 0.5, 1 - 1e-9])
@pytest.mark.parametrize("seed", range(3))
def test_two_examples_give_one_to_each_side(tmp_path, share, seed):
    records = exchanges(2)
    file = write_jsonl(tmp_path / "a.jsonl", records)
    data = prepared(file, task="sft", validation=share, seed=seed, sequence_length=200)
    assert len(data.train) == len(data.validation) == 1
    assert sorted(segments([*data.train, *data.validation])) == sorted(map(exchange, records))


def test_copies_of_one_example_cannot_be_divided(tmp_path):
    with pytest.raises(InputError, match=r"data\.validation: .*only one distinct example"):
        prepared(write_jsonl(tmp_path / "a.jsonl", ["same"] * 9), validation=0.5)


def test_each_single_document_gives_its_tail(tmp_path):
    texts = {tmp_path / "a.txt": PROSE[:5000], tmp_path / "b.txt": PROSE[5000:7000]}
    heads, tails = [], []
    for path, text in texts.items():
        path.write_text(text)
        tail = round(len(document(text)) / 10)
        heads, tails = heads + document(text)[:-tail], tails + document(text)[-tail:]
    data = prepared(list(texts), validation=0.1)
    assert (joined(data.train), joined(data.validation)) == (heads, tails)


@given(
    is_eos=st.lists(st.booleans(), min_size=4, max_size=30),
    share=st.floats(0.01, 0.99),
    layout=st.sampled_from([{}, {"packing": False}, {"isolate_documents": True}]),
)
def test_a_token_file_gives_its_tail_whatever_its_documents(tmp_path_factory, is_eos, share, layout):
    tokens = [tokenizer().eos_token_id if eos else position for position, eos in enumerate(is_eos)]
    file = tmp_path_factory.mktemp("data") / "a.bin"
    np.array(tokens, "<u2").tofile(file)
    data = prepared(file, validation=share, sequence_length=4, **layout)
    assert joined(data.train) + joined(data.validation) == tokens
    assert abs(len(joined(data.validation)) - share * len(tokens)) < 3
    assert_counts_match(data.train, data.summary.train)
    assert_counts_match(data.validation, data.summary.validation)


def test_a_document_too_short_to_divide_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(InputError, match=r"data\.validation: data.train\[0\] has 3 tokens"):
        prepared(tmp_path / "a.txt", validation=0.5)


def test_a_weighted_source_that_is_held_out_entirely_is_refused(tmp_path):
    texts = passages(40)
    large = write_jsonl(tmp_path / "a.jsonl", texts)
    held_out = [text for text in texts if tuple(document(text)) in sides(large, validation=0.5)[1]]
    small = write_jsonl(tmp_path / "b.jsonl", held_out[:2])
    with pytest.raises(InputError, match=r"All of data.train\[1\] is held out"):
        prepared([{"path": large, "weight": 1.0}, {"path": small, "weight": 1.0}], validation=0.5)


def test_validation_examples_that_are_also_trained_on_are_reported_at_every_start(tmp_path, capsys):
    texts = passages(30)
    train, validation = write_jsonl(tmp_path / "a.jsonl", texts[:20]), write_jsonl(tmp_path / "b.jsonl", texts[17:])
    for _ in range(2):
        data = prepared(train, validation=validation)
        assert "also holds 3 of its 13 examples" in capsys.readouterr().err
    assert joined(data.validation) == [token for text in texts[17:] for token in document(text)]
    prepared(train, validation=write_jsonl(tmp_path / "c.jsonl", texts[20:]))
    assert "warning" not in capsys.readouterr().err


def test_the_summary_says_when_a_share_is_missed_by_far(tmp_path):
    texts = passages(2)
    data = prepared(write_jsonl(tmp_path / "a.jsonl", texts), validation=0.001)
    held = len(joined(data.validation)) / sum(len(document(text)) for text in texts)
    assert f"Validation has {100 * held:.3g}% of the tokens, not 0.1%" in str(data.summary)
    assert "Validation has" not in str(
        prepared(write_jsonl(tmp_path / "b.jsonl", passages(600)), validation=0.2).summary
    )
