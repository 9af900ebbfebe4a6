"""Compares a 4-bit checkpoint with transformers on the weights that it stands for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

from plait_kernels.quantization import Quantized
from plait_kernels.reference.backend import ReferenceKernels
from plait_router.generation import Request
from small_models.in_process import c_kernels, generate, load
from small_models.targets import PROMPTS, RELATIVES, TARGETS, build
from small_models.thread_ranks import thread_ranks

TEXT = PROMPTS[3]
ON_THE_C_KERNELS = 0.02  # they round the inputs of quantized weights
# Two shards cut a group of the MLPs' 96 in half.
WHOLE_GROUPS = dict(
    hidden_size=64, intermediate_size=96, shared_intermediate_size=96, moe_intermediate_size=32, head_dim=16,
    shared_expert_intermediate_size=32, moe_shared_expert_intermediate_size=32, prefix_dense_intermediate_size=32,
    moe_latent_size=32, mamba_n_heads=8, mamba_d_state=8, mamba_num_heads=24, mamba_head_dim=8, ssm_state_size=8,
    linear_num_value_heads=8, linear_value_head_dim=8, linear_key_head_dim=8, num_attention_heads=4,
    num_key_value_heads=2,
)  # fmt: skip


class Recording(ReferenceKernels):
    """Notes what it is given to pack."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.packed = []

    def pack(self, weight, bias=None, *, gated=False):
        self.packed.append(weight)
        return super().pack(weight, bias, gated=gated)

    @property
    def in_4_bits(self):
        return [each for each in self.packed if isinstance(each, Quantized) and each.format.bits == 4]


def save_in_whole_groups(name, folder, **changes):
    kind, fields = (TARGETS | RELATIVES)[name]
    known = transformers.AutoConfig.for_model(kind).to_dict() | fields
    sizes = {key: size for key, size in WHOLE_GROUPS.items() if known.get(key)}
    if fields.get("mamba_n_groups") == 3:
        sizes["mamba_n_groups"] = 4
    build(kind, **fields | sizes | changes).save_pretrained(folder)
    return folder


def oracle_of(wide):
    return transformers.AutoModelForCausalLM.from_pretrained(wide, experts_implementation="eager")


@torch.no_grad()
def logprobs_of(oracle):
    tokens = torch.tensor(TEXT)
    return oracle(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None]).flatten()


def assert_logprobs(folder, want, *, shards=1, kernels=None, tolerance=2e-4, adapter=0, **options):
    """Gives the kernels of the last shard."""

    def run(ranks):
        own = kernels or Recording()
        request = Request(TEXT, 1, prompt_logprobs=0, adapter=adapter)
        (update,) = generate(load(folder, kernels=own, ranks=ranks, **options), [request])
        return own, [each.chosen for each in update.prompt_logprobs]

    with ThreadPoolExecutor(shards) as pool:
        used, got = list(pool.map(run, thread_ranks(shards)))[-1]
    assert got == pytest.approx(want.tolist(), abs=tolerance, rel=2e-5)
    return used


def check_packed(folder, wide, shard_counts=(1, 2)):
    """Alone, a shard must hold just as many weights in 4 bits as the checkpoint does."""
    want = logprobs_of(oracle_of(wide))
    assert_logprobs(folder, want, kernels=c_kernels(), tolerance=ON_THE_C_KERNELS)
    kernels, *_ = [assert_logprobs(folder, want, shards=shards) for shards in shard_counts]
    stored = load_file(folder / "model.safetensors")
    values = [
        tensor
        for name, tensor in stored.items()
        if name.endswith(("_packed", "qweight")) or (name.endswith(".weight") and tensor.dtype == torch.uint8)
    ]
    assert sum(each.values.nbytes for each in kernels.in_4_bits) == sum(each.nbytes for each in values) > 0
    return kernels
