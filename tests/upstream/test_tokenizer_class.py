from transformers import AutoConfig, AutoTokenizer

from tests.support.tokenizers import small_tokenizer
from toolkit.upstream.tokenizer_class import keep_class_beside

TEXT = "the value of 12345"


def reloaded_ids(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("qwen2").save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder).encode(TEXT)


def test_the_fault_is_still_there_and_the_workaround_mends_it(tmp_path):
    tokenizer = small_tokenizer("pieces")
    assert reloaded_ids(tokenizer, tmp_path / "plain") != tokenizer.encode(TEXT)
    keep_class_beside(tokenizer, "qwen2")
    assert reloaded_ids(tokenizer, tmp_path / "kept") == tokenizer.encode(TEXT)


def test_other_models_get_no_auto_map(tmp_path):
    tokenizer = small_tokenizer()
    keep_class_beside(tokenizer, "llama")
    tokenizer.save_pretrained(tmp_path)
    assert "auto_map" not in (tmp_path / "tokenizer_config.json").read_text()
