import pytest
import torch
from transformers import AutoConfig

from tests.support.rehearsal import train_on
from tests.support.runs import exported_weights, logged, pretrain_recipe, sft_recipe, train_here
from toolkit.recipe.load import load_recipe
from toolkit.storage import local_cache
from toolkit.training import compilation
from toolkit.training.compilation import wants_compilation
from toolkit.upstream.compiler import survive_failures

GPT2_124M = ["data.sequence_length=1024", "training.global_batch_size=64"]


@pytest.mark.parametrize(
    ("device", "steps", "settings", "expected"),
    [
        ("cuda", 10_000, [], True),
        ("cuda", 100, [], False),
        ("cpu", 100, [], True),
        ("cpu", 2, [], False),
        ("xla", 10_000, [], False),
        ("cuda", 10_000, ["training.torch_compile=false"], False),
        ("cuda", 1, ["training.torch_compile=true"], True),
        ("cuda", 10_000, ["data.packing=false"], False),
        ("cuda", 10_000, ["data.isolate_documents=true"], True),
        ("cpu", 10_000, ["data.isolate_documents=true"], False),
    ],
)
def test_long_runs_are_compiled_unless_the_recipe_decides(tmp_path, device, steps, settings, expected):
    recipe = load_recipe(pretrain_recipe(tmp_path), [*GPT2_124M, *settings])
    assert wants_compilation(recipe, AutoConfig.for_model("gpt2"), device, steps) is expected


def lose_the_compiler(rank):
    from torch._inductor import config

    config.cpp.cxx = ("no-such-compiler",)
    compilation._BREAK_EVEN["cpu"] = 0


def test_without_a_compiler_a_run_goes_on_unless_it_asked_for_one(tmp_path):
    path = pretrain_recipe(tmp_path)
    assert "blocks run uncompiled" in train_on(1, path, tmp_path / "chosen", before=lose_the_compiler)
    assert len(logged(tmp_path / "chosen")) == 8
    asked = train_on(1, path, tmp_path / "asked", "training.torch_compile=true", before=lose_the_compiler, status=2)
    assert "training.torch_compile: torch cannot compile" in asked


@pytest.mark.full
@pytest.mark.parametrize("write", [pretrain_recipe, sft_recipe])
def test_compiled_blocks_give_the_eager_losses_and_are_compiled_in_the_first_step_alone(tmp_path, write):
    from torch._dynamo.utils import counters
    from transformers import TrainerCallback

    class Graphs(TrainerCallback):
        def on_step_end(self, *_, **__):
            graphs.append(counters["stats"]["unique_graphs"])

    path, graphs = write(tmp_path), [counters["stats"]["unique_graphs"]]
    settings = ["training.per_device_train_batch_size=3"]
    compiled = train_here(
        path, *settings, "training.torch_compile=true", output_dir=tmp_path / "c", callbacks=[Graphs()]
    )
    # One is the trial of the compiler. Attention over packed rows cuts a block into a few.
    assert 2 <= graphs[1] - graphs[0] <= 12
    assert graphs[-1] == graphs[1]
    eager = train_here(path, *settings)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(compiled, key) == pytest.approx(logged(eager, key), abs=1e-5)


@pytest.mark.full
def test_a_compiled_run_resumes_bit_for_bit_from_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    path, settings = pretrain_recipe(tmp_path), ["training.torch_compile=true", "model.config.resid_pdrop=0.1"]
    train_on(1, path, tmp_path / "unbroken", *settings)
    assert any((local_cache() / "compiled" / "fxgraph").iterdir())
    for stop in (3, None):
        train_on(1, path, tmp_path / "run", *settings, stop_at_step=stop)
    torch.testing.assert_close(
        exported_weights(tmp_path / "run"), exported_weights(tmp_path / "unbroken"), atol=0, rtol=0
    )


def fail_on_blocks(rank):
    from torch._inductor import compile_fx

    def compile_trial_alone(graph, inputs, **_):
        if len(inputs) > 1:
            raise RuntimeError("no such kernel")
        return graph

    compile_fx.compile_fx = compile_trial_alone
    compilation._BREAK_EVEN["cpu"] = 0


@pytest.mark.full
def test_blocks_that_fail_to_compile_give_the_eager_losses_with_a_notice(tmp_path):
    path = pretrain_recipe(tmp_path)
    said = train_on(1, path, tmp_path / "chosen", before=fail_on_blocks)
    assert said.count("Some of the model runs uncompiled") == 1
    assert "Traceback" not in said
    assert logged(tmp_path / "chosen") == pytest.approx(logged(train_here(path)), abs=1e-5)


@pytest.mark.full
def test_blocks_that_the_rule_compiles_give_the_eager_losses_without_a_failure(tmp_path, monkeypatch, capfd):
    path = pretrain_recipe(tmp_path)
    eager = train_here(path)
    monkeypatch.setitem(compilation._BREAK_EVEN, "cpu", 0)
    try:
        chosen = train_here(path, output_dir=tmp_path / "chosen")
    finally:
        survive_failures(None)
    said = "".join(capfd.readouterr())
    assert "The blocks are compiled" in said
    assert "uncompiled" not in said
    for key in ("loss", "grad_norm"):
        assert logged(chosen, key) == pytest.approx(logged(eager, key), abs=1e-5)
