"""After `prepare`, a run needs no network: here it has none, in a namespace whose only interface is down."""

import subprocess

import pytest

from tests.support.runs import TEXT, TOOLKIT, logged, pretrain_recipe, toolkit
from tests.support.tokenizers import GPT2

CUT_OFF = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def offline():
    if subprocess.run(["sh", "-c", '"$@" true', "-", *CUT_OFF], capture_output=True).returncode:
        pytest.skip("needs network namespaces, and util-linux for `unshare`")
    return lambda *arguments: subprocess.run([*CUT_OFF, *TOOLKIT, *arguments], capture_output=True, text=True)


def test_a_prepared_run_on_hub_weights_and_remote_data_trains_and_samples_offline(tmp_path, web, offline):
    (web.folder / "text.txt").write_text(TEXT)
    arguments = [str(pretrain_recipe(tmp_path)), f"model.name={GPT2}", f"data.train={web.url}/text.txt", "lora.r=2"]
    arguments += ["data.validation=null", "training.max_steps=2", "training.global_batch_size=1"]
    arguments += ["samples={prompts: [The], max_new_tokens: 2}"]

    unprepared = offline("train", *arguments)
    assert unprepared.returncode == 2, unprepared.stderr
    assert "text.txt" in unprepared.stderr

    toolkit("prepare", *arguments)
    result = offline("train", *arguments)
    assert result.returncode == 0, result.stderr
    assert len(logged(tmp_path / "run")) == 2
    assert "Sample:" in result.stderr
