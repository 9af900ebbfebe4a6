"""The real granite-4.0-350m, packed by compressed-tensors."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from plait_kernels.reference.backend import ReferenceKernels
from plait_router.generation import Request
from small_models.four_bits import Compressed, packed_checkpoint
from small_models.in_process import generate, load
from small_models.literate import TEXT
from small_models.published import GRANITE, accepted_with_the_tokens_of
from small_models.server import serve

pytestmark = [pytest.mark.real_models, pytest.mark.slow]


def test_w4a16_gives_the_logits_and_tokens_of_transformers_on_its_dequantized_weights(tmp_path):
    source = Path(hf_hub_download(GRANITE, "model.safetensors")).parent
    hf_hub_download(GRANITE, "config.json")
    folder, wide = packed_checkpoint(source, tmp_path, Compressed("W4A16_ASYM", 128))
    shutil.copy(hf_hub_download(GRANITE, "tokenizer.json"), folder)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokens = torch.tensor(tokenizer(TEXT[:2000])["input_ids"][:64])
    with torch.no_grad():
        want = oracle(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None]).flatten()

    for kernels, tolerance in (ReferenceKernels(torch.device("cpu")), 1e-3), (None, 0.02):  # C rounds the inputs
        (update,) = generate(load(folder, kernels=kernels), [Request(tuple(tokens.tolist()), 1, prompt_logprobs=0)])
        error = (torch.tensor([each.chosen for each in update.prompt_logprobs]) - want).abs().max()
        print(f"largest error of a log-probability: {error:.1e}")
        assert error <= tolerance

    with serve("--model-id", folder, "--device", "cpu", "--num-shard", 2, "--quantize", "compressed-tensors") as server:
        assert accepted_with_the_tokens_of(oracle, tokenizer, server) > 0
        assert "bundled SlimEagle" in server.log.read_text() and "int4" in server.log.read_text()
