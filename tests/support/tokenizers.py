"""Small real tokenizers of the two common families, and recipes that lead to one."""

from functools import cache
from pydoc_data.topics import topics

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

from toolkit.recipe.schema import Recipe

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def small_tokenizer(family="bytes", template=None, special=(), bos="<s>", eos="</s>"):
    """`bytes` is like GPT-2 and Llama 3, `pieces` like Llama 2 and Gemma. Both put BOS before plain text."""
    backend = Tokenizer.from_str(_learnt(family))
    backend.add_special_tokens(
        [AddedToken(t, normalized=False) if isinstance(t, str) else t for t in (bos, eos, *special)]
    )
    add_bos = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))])
    trim = [processors.ByteLevel(trim_offsets=True)] if family == "bytes" else []
    backend.post_processor = processors.Sequence([*trim, add_bos])
    return TokenizersBackend(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


@cache
def _learnt(family):
    if family == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=[f"<0x{byte:02X}>" for byte in range(256)])
    backend.train_from_iterator(topics["specialnames"].splitlines(), trainer)
    # Byte pieces were special only to get them into the vocabulary.
    vocabulary_only = Tokenizer(backend.model)
    vocabulary_only.pre_tokenizer, vocabulary_only.decoder = backend.pre_tokenizer, backend.decoder
    return vocabulary_only.to_str()


def recipe_for(tokenizer=None, *, task="pretrain", model=None, train="unread.txt", **data):
    return Recipe.model_validate(
        {
            "task": task,
            "output_dir": "unused",
            "model": model or {"architecture": "gpt2"},
            "tokenizer": tokenizer or {},
            "data": {"train": [{"path": str(train)}], "sequence_length": 8, **data},
        }
    )
