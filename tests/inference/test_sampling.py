import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.runs import pretrain_recipe, sft_recipe, train_here
from toolkit.errors import InputError
from toolkit.inference.sampling import Sampling
from toolkit.workflows.sample import print_samples


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    recipe = pretrain_recipe(folder)
    return train_here(recipe, f"data.cache={folder}/cache", "training.max_steps=60", "training.learning_rate=1e-2")


@pytest.fixture
def sample(capsys):
    def draw(model, prompt, chat=False, **settings):
        capsys.readouterr()
        print_samples(str(model), [prompt], Sampling(**settings), chat=chat, use_cpu=True)
        return capsys.readouterr().out

    return draw


def test_temperature_zero_takes_the_likeliest_tokens(run, sample):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(f"{run}/model"),
        AutoTokenizer.from_pretrained(f"{run}/model"),
    )
    ids = tokenizer.encode("The ")
    for _ in range(20):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    expected = tokenizer.decode(ids) + "\n"
    assert sample(run, "The ", temperature=0, max_new_tokens=20) == expected
    assert sample(run, "The ", temperature=1e-45, max_new_tokens=20) == expected
    assert sample(run, "The ", top_k=1, max_new_tokens=20) == expected
    assert sample(run, "The ", top_p=1e-6, max_new_tokens=20) == expected


def test_a_seed_repeats_a_sample_that_goes_on_past_the_context(run, sample):
    first, again, other = (sample(run, "The ", seed=seed, top_k=10, max_new_tokens=150) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == len("The ") + 150 + 1


@pytest.mark.parametrize(
    ("prompt", "chat", "message"),
    [
        ("Ωmega", False, "no token for 'Ω'"),
        ("a" * 33, False, "context of 32"),
        ("a", True, "no chat template"),
        ("caf\udce9", False, "not valid text"),
    ],
)
def test_a_prompt_that_the_model_cannot_take_gets_a_message(run, sample, prompt, chat, message):
    with pytest.raises(InputError, match=message):
        sample(run, prompt, chat)


def test_a_recipes_prompt_is_checked_before_training(tmp_path):
    with pytest.raises(InputError, match=r"samples\.prompts\[0\]"):
        train_here(pretrain_recipe(tmp_path), "samples.prompts=[Ω]")
    assert not (tmp_path / "run").exists()


def test_an_adapter_answers_in_the_template_that_it_was_trained_with_and_stops(tmp_path, sample):
    recipe = sft_recipe(tmp_path)
    (tmp_path / "chats.jsonl").write_text('{"prompt": "Say it", "completion": "the object"}\n' * 40)
    run = train_here(recipe, "data.validation=null", "training.max_steps=40", "training.learning_rate=1e-2")
    assert sample(run, "Say it", chat=True, temperature=0) == "the object\n"


def test_a_finished_run_does_not_fail_for_want_of_memory_for_its_samples(tmp_path, monkeypatch, capsys):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("toolkit.workflows.sample.load_for_inference", too_large)
    train_here(pretrain_recipe(tmp_path), "samples.prompts=[The]")
    assert "there are no samples" in capsys.readouterr().err
