"""Configs go through Accelerate's own launcher code, and what it would export is read back."""

import os
import re
from pathlib import Path

import pytest
import yaml
from accelerate.commands import launch as accelerate

from toolkit.errors import InputError
from toolkit.launch.accelerate_settings import forget_accelerate, reconcile
from toolkit.launch.configs import accelerate_config
from toolkit.launch.layout import Layout
from toolkit.recipe.load import load_recipe
from toolkit.recipe.parallel import ParallelConfig

CONFIGS = Path(__file__).parents[2] / "accelerate_configs"


@pytest.fixture
def export(tmp_path, monkeypatch):
    def exported(config, changes=None):
        settings = yaml.safe_load(config if "\n" in config else (CONFIGS / f"{config}.yaml").read_text())
        for key, value in {"main_process_port": 0, **(changes or {})}.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        seen = {}
        monkeypatch.setattr(accelerate, "_run_torchrun", lambda _: seen.update(os.environ))
        monkeypatch.setattr(accelerate, "_run_subprocess", lambda _, environ, __: seen.update(environ))
        accelerate.launch_command(accelerate.launch_command_parser().parse_args(["--config_file", str(file), "script"]))
        return seen

    return exported


def recipe(*overrides):
    return load_recipe("demo", ["training.bf16=null", *overrides])


@pytest.mark.parametrize(
    "parallel",
    [
        {"strategy": "ddp"},
        {"strategy": "ddp", "tensor": 2},
        {"strategy": "fsdp", "tensor": 2, "offload": True},
        {"strategy": "hsdp", "replicas": 4},
        {"strategy": "zero2"},
        {"strategy": "zero2", "offload": True},
        {"strategy": "zero3", "offload": True},
    ],
    ids=str,
)
def test_a_generated_config_means_what_it_was_made_from(export, capsys, parallel):
    environ = export(accelerate_config(ParallelConfig(**parallel), Layout(8)))
    capsys.readouterr()
    assert reconcile(recipe(), environ, 8) == (recipe(), ParallelConfig(**parallel))
    assert capsys.readouterr().err == ""
    forget_accelerate(environ)
    assert not [name for name in environ.keys() - os.environ.keys() if re.search("ACCELERATE|FSDP|PARALLELISM", name)]


def test_only_accelerate_overrides_the_recipe_and_it_says_so(export, capsys):
    sharded = recipe("parallel.strategy=fsdp", "parallel.offload=true")
    assert reconcile(sharded, {}, 2)[1] == sharded.parallel
    assert capsys.readouterr().err == ""
    for config in ("ddp", "single"):
        assert reconcile(sharded, export(config), 2)[1] == ParallelConfig(strategy="ddp")
        assert "overrides the recipe's `parallel`: ddp, not fsdp (offload: true)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "changes", "name"),
    [
        ("ddp", {"mixed_precision": "fp16"}, "mixed_precision"),
        ("ddp", {"dynamo_config": {"dynamo_backend": "EAGER"}}, "dynamo_backend"),
        ("ddp", {"dynamo_config": {"dynamo_backend": "INDUCTOR"}}, "dynamo_backend"),
        ("ddp", {"parallelism_config": {"parallelism_config_dp_shard_size": 2}}, "parallelism_config"),
        ("fsdp", {"fsdp_config": {"fsdp_version": 1}}, "fsdp_version"),
        ("fsdp", {"fsdp_config": {"fsdp_reshard_after_forward": False}}, "fsdp_reshard_after_forward"),
        ("fsdp", {"fsdp_config": {"fsdp_auto_wrap_policy": "SIZE_BASED_WRAP"}}, "fsdp_auto_wrap_policy"),
        ("fsdp", {"fsdp_config": {"fsdp_state_dict_type": "FULL_STATE_DICT"}}, "fsdp_state_dict_type"),
        ("fsdp", {"parallelism_config": {"parallelism_config_cp_size": 2}}, "parallelism_config_cp_size"),
        ("hsdp", {"parallelism_config": {"parallelism_config_dp_shard_size": 4}}, "parallelism_config_dp_shard_size"),
        ("zero2", {"deepspeed_config": {"zero_stage": 1}}, "zero_stage"),
        ("zero2", {"deepspeed_config": {"offload_param_device": "cpu"}}, "offload_param_device"),
        ("zero3", {"deepspeed_config": {"offload_optimizer_device": "nvme"}}, "offload_optimizer_device"),
        ("zero3", {"deepspeed_config": {"offload_optimizer_device": "cpu"}}, "offload_param_device"),
        ("zero3", {"deepspeed_config": {"deepspeed_config_file": "ds.json"}}, "deepspeed_config_file"),
        ("zero3", {"deepspeed_config": {"gradient_clipping": "much"}}, "gradient_clipping"),
    ],
)
def test_what_would_not_be_honoured_is_refused_by_name(export, config, changes, name):
    with pytest.raises(InputError) as refusal:
        reconcile(recipe("training.torch_compile=null"), export(config, changes), 2)
    assert [problem.place for problem in refusal.value.problems] == [f"Accelerate config: {name}"]


BATCH = ["training.global_batch_size=16", "training.per_device_train_batch_size=2"]


@pytest.mark.parametrize(
    ("changes", "contradiction", "agreement", "silence", "notice"),
    [
        ({"mixed_precision": "bf16"}, ["training.bf16=false"], ["training.bf16=true"], [], "training.bf16 is true"),
        (
            {"deepspeed_config": {"gradient_clipping": 0.5}},
            ["training.max_grad_norm=1.0"],
            ["training.max_grad_norm=0.5"],
            ["training.max_grad_norm=null"],
            "The recipe decides: training.max_grad_norm is 1",
        ),
        (
            {"deepspeed_config": {"gradient_accumulation_steps": 4}},
            [BATCH[1], "training.global_batch_size=32"],
            BATCH,
            ["training.per_device_train_batch_size=null"],
            "The recipe decides: accumulation",
        ),
    ],
)
def test_the_recipe_decides(export, capsys, changes, contradiction, agreement, silence, notice):
    environ = export("zero2", changes)
    with pytest.raises(InputError, match=f"^{contradiction[-1].partition('=')[0]}: It is .* but the Accelerate config"):
        reconcile(recipe(*contradiction), environ, 2)
    capsys.readouterr()
    assert reconcile(recipe(*agreement), environ, 2)[0] == recipe(*agreement)
    assert capsys.readouterr().err == ""
    adopted = reconcile(recipe(*silence), environ, 2)[0]
    assert adopted.training.bf16 is (True if "mixed_precision" in changes else None)
    assert notice in capsys.readouterr().err


def test_no_precision_counts_as_unset(export):
    environ = export("ddp", {"mixed_precision": "no"})
    assert reconcile(recipe("training.bf16=true"), environ, 2)[0].training.bf16 is True
