"""Small tokenizers of each family, built in memory."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<s>", "</s>", "<turn>"]
BOS, EOS, TURN = range(3)
CORPUS = ["Monday, Tuesday, Wednesday, Thursday", "1, 2, 3, 4, 5, 6, 7", "Hello world, héllo 🙂🙂 日本語 and so on\n"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def byte_level() -> tokenizers.Tokenizer:
    """Like Cohere's: it adds a BOS. Some merges end inside a character."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_tokens(["<call me>", "語!"])
    return backend


def byte_fallback() -> tokenizers.Tokenizer:
    """Like Llama 2's: a marker for a space, and a token for each byte of an unknown character."""
    names = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé", "▁a", "▁b", "▁▁", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁"), ("a", "b")]
    backend = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, merges, byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


def metaspace() -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False))
    return backend


def word_level() -> tokenizers.Tokenizer:
    """It has no decoder and no token for unknown words."""
    backend = tokenizers.Tokenizer(models.WordLevel({name: n for n, name in enumerate([*SPECIAL, "a", "b", "cd"])}))
    backend.add_special_tokens(SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def save(folder: Path, backend: tokenizers.Tokenizer, **config: object) -> Path:
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder
