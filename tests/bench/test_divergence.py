"""`python -m plait_lab divergence`"""

import json
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from plait_bench.settings import BenchError
from plait_lab import divergence
from plait_lab.__main__ import app
from router.chat.models import tokenizer_of
from router.text import toy_tokenizers as toys
from small_models.targets import build

LENGTH = 24
TOKENIZER = tokenizer_of("granite-4")._backend


@pytest.fixture
def model():
    return build("granite", hidden_size=64, intermediate_size=64, vocab_size=TOKENIZER.get_vocab_size() | 1)


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    toys.save(tmp_path, TOKENIZER)
    monkeypatch.setattr(divergence, "LENGTH", LENGTH)

    def run(*prompts):
        (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
        flags = ["--prompts", tmp_path / "prompts.jsonl", "--save-base", tmp_path / "base"]
        arguments = map(str, ["divergence", tmp_path, *flags])
        return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout

    return run


def test_int4_diverges_more_than_int8_and_the_base_file_holds_what_transformers_predicts(run, model, tmp_path):
    int8, int4 = (line.split("|")[2:5] for line in run([5, 6, 7], [8] * LENGTH).splitlines()[-2:])
    assert int(int8[1]) == 1
    assert 0 < 10 * float(int8[2]) < float(int4[2])

    stored = (tmp_path / "base").read_bytes()
    mark, length, vocab_size, count, *text = struct.unpack_from(f"=8s{3 + LENGTH}i", stored)
    assert (mark, length, count, text[:3]) == (b"_logits_", LENGTH, 1, [5, 6, 7])
    row = np.dtype([("step", "f4"), ("offset", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    rows = np.frombuffer(stored, row, offset=20 + 4 * LENGTH)
    got = rows["offset"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocab_size]
    with torch.no_grad():
        want = model(torch.tensor([text]), use_cache=False).logits[0, LENGTH // 2 : -1].log_softmax(1)
    want = want.maximum(want.amax(1, keepdim=True) - 16)  # the format's floor
    np.testing.assert_allclose(got, want.numpy(), atol=1e-3)


def test_prompts_that_are_all_too_long_are_refused(run):
    with pytest.raises(BenchError, match="no prompt has at most 12 tokens"):
        run([8] * LENGTH)


@pytest.mark.parametrize("command", ["divergence", "kv-error"])
def test_a_checkpoint_without_a_tokenizer_is_refused(model, tmp_path, command):
    model.save_pretrained(tmp_path)
    with pytest.raises(BenchError, match=r"has no tokenizer\.json"):
        CliRunner().invoke(app, [command, str(tmp_path)], catch_exceptions=False)


def test_passages_are_spread_over_the_text_and_never_overlap(monkeypatch):
    monkeypatch.setattr(divergence, "LENGTH", 4)
    letters = SimpleNamespace(encode=lambda text, **_: text)

    def passages(count, text):
        return ["".join(each) for each in divergence.passages(letters, count, text)]

    assert passages(2, "abcdefghijkl") == ["abcd", "ghij"]
    assert passages(9, "abcdefghijkl") == ["abcd", "efgh", "ijkl"]
    with pytest.raises(BenchError, match="the text has 3 tokens, but a passage needs 4"):
        passages(1, "abc")
