"""Small models that have read some real text, Python's own manual, so that there is something for a draft to learn."""

import copy
import functools
import json
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

from small_models.targets import target

TEXT = " ".join(" ".join(topics.values()).split())[:200_000]
VOCAB = 320
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
PASSAGES = [TEXT[at : at + 60] for at in range(1000, 100_000, 20_000)]


@functools.cache
def tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], VOCAB, special_tokens=["<pad>", "<end>"], show_progress=False)
    return bpe


@functools.cache
def literate(name, characters):
    torch.manual_seed(0)
    config = copy.deepcopy(target(name).config)
    config.update(dict(vocab_size=VOCAB, max_position_embeddings=2048))
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.tensor(tokenizer().encode(TEXT[:characters]).ids)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(120):
        batch = tokens[torch.randint(len(tokens) - 32, (12, 1)) + torch.arange(32)]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save_literate(name, root, characters=None):
    if not (folder := root / f"literate-{name}-{characters or 'all'}").exists():
        literate(name, characters).save_pretrained(folder)
        tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@torch.no_grad()
def is_greedy(name, prompt, answer):
    logits = literate(name, None)(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -len(answer) :]
    return logits.argmax(-1).tolist() == answer
