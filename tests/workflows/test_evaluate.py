import json

import pytest

from tests.support.runs import logged, sft_recipe, train_here, write_chats
from tests.workflows.test_offline import offline  # noqa: F401


@pytest.mark.full
def test_remote_chats_that_were_prepared_are_answered_and_scored_offline(tmp_path, web, offline):  # noqa: F811
    write_chats(web.folder / "held-out.jsonl", 5)
    source = f"{web.url}/held-out.jsonl"
    run = train_here(sft_recipe(tmp_path), f"data.validation={source}")
    result = offline("eval", run, tmp_path / "base", "--data", source, "--generate", "--max-new-tokens", "4", "--json")
    assert result.returncode == 0, result.stderr
    adapter, base = map(json.loads, result.stdout.splitlines())
    assert adapter["loss"] == pytest.approx(logged(run, "eval_loss")[8], abs=1e-2)
    assert (base["answers"], base["exact_match"], base["tokens"]) == (5, 0, adapter["tokens"])
