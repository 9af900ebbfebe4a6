"""`--quantize` on the real granite-4.0-350m."""

from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from plait_lab.divergence import Subject, compare, passages
from plait_models.checkpoint import Checkpoint
from plait_router.generation import Request
from plait_router.text.tokenizer_files import load_tokenizer
from small_models.in_process import generate, load, tokens_of
from small_models.published import GRANITE
from small_models.server import serve, token_ids

pytestmark = [pytest.mark.real_models, pytest.mark.slow]

Q4_0_BYTES = 224_907_264


def granite():
    return Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))


def test_int4_keeps_its_divergence_in_fewer_bytes_than_q4_0():
    """docs/quantization.md compares with Q4_0, on another text. Python's manual changes with its version."""
    folder = granite()
    exact, rounded = (Subject(Checkpoint.open(folder), scheme) for scheme in (None, "int4"))
    divergence = compare(exact, rounded, passages(load_tokenizer(folder), 8))
    assert divergence.by_token.mean() <= 0.22
    assert rounded.weight_bytes <= 0.9 * Q4_0_BYTES


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_bundled_draft_is_accepted_and_keeps_the_tokens(scheme):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chat = [{"role": "user", "content": "Write a Python function that sorts a list."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    chains = "--speculate", 3, "--speculate-policy", "fixed"  # the adaptive one follows the machine's load
    with serve("--model-id", GRANITE, "--device", "cpu", "--quantize", scheme, *chains) as server:
        reply = server.complete(prompt, 48)
        assert "bundled SlimEagle" in server.log.read_text()
    alone = generate(load(granite(), scheme=scheme), [Request(tuple(prompt), 48)])
    assert token_ids([reply]) == tokens_of(alone)
    accepted = reply.usage.completion_tokens_details.accepted_prediction_tokens
    print(f"{scheme}: {48 / (48 - accepted):.2f} tokens a step")
    assert accepted >= 12
