import os

import pytest

from tests.support.sources import items, refusal, resolved, texts, written


@pytest.mark.parametrize(
    "body",
    [
        "yield 'a'; yield {'text': 'b'}",
        "return ['a', 'b']",
        "import datasets; return datasets.Dataset.from_dict({'text': ['a', 'b']})",
    ],
)
def test_a_function_gives_records(tmp_path, capsys, body):
    file = written(tmp_path / "mine.py", f"def load():\n    print('noise'); {body}")
    assert texts(f"{file}:load") == ["a", "b"]
    assert capsys.readouterr().out == ""


def test_a_program_that_the_function_starts_stays_out_of_standard_output(tmp_path, capfd):
    file = written(tmp_path / "mine.py", "import os\ndef load():\n    os.system('echo noise'); yield 'a'")
    assert texts(f"{file}:load") == ["a"]
    os.write(1, b"result")
    assert capfd.readouterr() == ("result", "noise\n")


def test_a_function_of_an_installed_package(tmp_path, monkeypatch):
    written(tmp_path / "lab_package/__init__.py", "")
    helper = written(tmp_path / "lab_package/words.py", "WORDS = ['a']")
    written(tmp_path / "lab_package/data.py", "from .words import WORDS\ndef load(): return WORDS")
    monkeypatch.syspath_prepend(tmp_path)
    assert texts("lab_package.data:load") == ["a"]
    before = resolved("lab_package.data:load").fingerprint
    written(helper, "WORDS = ['b']")
    assert resolved("lab_package.data:load").fingerprint != before


def test_resolving_runs_nothing(tmp_path):
    file = written(tmp_path / "mine.py", f"open({str(tmp_path / 'ran')!r}, 'w')\ndef load(): yield 'a'")
    resolved(f"{file}:load")
    assert not (tmp_path / "ran").exists()


def test_the_fingerprint_follows_the_name_the_file_and_its_neighbours(tmp_path):
    code = "def load():\n    from lab_words import WORD\n    yield WORD\nother = load\n"
    file, helper = written(tmp_path / "mine.py", code), written(tmp_path / "lab_words.py", "WORD = 'a'")
    assert texts(f"{file}:load") == ["a"]
    seen = [resolved(f"{file}:load").fingerprint, resolved(f"{file}:other").fingerprint]
    for changed in (file, helper):
        written(changed, changed.read_text() + "\nX = 1")
        seen.append(resolved(f"{file}:load").fingerprint)
    assert len(set(seen)) == 4


def test_a_quick_edit_is_what_runs(tmp_path):
    for word in "ab":
        assert texts(f"{written(tmp_path / 'mine.py', f'def load(): yield {word!r}')}:load") == [word]


@pytest.mark.parametrize(
    ("code", "place", "cause"),
    [
        ("def load():\n    yield 'a'\n    yield {}['key']", "mine.py:3", "KeyError"),
        ("import absent_module\ndef load(): ...", "mine.py:1", "absent_module"),
        ("def load():\n    raise SystemExit(0)", "mine.py:2", "SystemExit"),
        ("\ndef load(:", "mine.py:2", "Python"),
        ("def load(argument): ...", "mine.py:load", "argument"),
        ("def other(): ...", "data.train[0]", "no function"),
        ("load = 3", "mine.py:load", "no function"),
        ("def load(): return {'text': ['a']}", "mine.py:load", "dict"),
        ("def load(): ...", "mine.py:load", "NoneType"),
        ("def load(): return []", "mine.py:load", "empty"),
    ],
)
def test_a_faulty_function_is_explained(tmp_path, code, place, cause):
    problem = refusal(f"{written(tmp_path / 'mine.py', code)}:load")
    assert problem.place.endswith(place)
    assert cause in problem.cause


def test_a_record_that_contains_itself_is_a_bad_one(tmp_path):
    file = written(tmp_path / "mine.py", "def load():\n    row = {}\n    row['text'] = row\n    yield row")
    assert "nested" in items(f"{file}:load")[0].problem.cause


@pytest.mark.parametrize("path", ["absent.py:load", "absent.module:load"])
def test_a_missing_module_is_refused(path):
    assert "no Python file" in refusal(path).cause
