"""A smaller KV cache through the real router and shards."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy

import pytest
import torch

from plait_router.generation import Request
from small_models.in_process import c_kernels, generate, load, tokens_of
from small_models.server import serve, token_ids
from small_models.targets import PROMPTS


@pytest.mark.slow
def test_every_shard_keeps_the_dtype_that_the_variable_names(folders):
    """E5M2 errs enough to change the tokens, so they tell whether it was used."""
    folder, kernels = folders.target("cohere2"), copy(c_kernels())
    kernels.kv_dtype = torch.float8_e5m2
    requests = [Request(prompt, 16, ignore_eos=True) for prompt in PROMPTS]
    default, narrow = (tokens_of(generate(load(folder, kernels=each), requests)) for each in (None, kernels))
    assert narrow != default
    flags = "--model-id", folder, "--device", "cpu", "--dtype", "float32", "--num-shard", 2
    with serve(*flags, env={"KV_CACHE_DTYPE": "fp8_e5m2"}) as server, ThreadPoolExecutor(4) as pool:
        assert token_ids(pool.map(lambda prompt: server.complete(prompt, 16, ignore_eos=True), PROMPTS)) == narrow
        assert server.log.read_text().count("Keeping the KV cache in float8_e5m2") == 1
