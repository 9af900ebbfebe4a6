"""Random operands on the host, scaled so that results are of order one."""

import torch

from kernel_cases.compare import Unpacked
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Norm, Rope, Sampling
from plait_kernels.quantization import FP8, Quantized, WeightFormat, quantize

FOUR_BITS = {  # the format, and for int4 the scales' dtype and whether it has zeros
    "int4": (WeightFormat("int4", 32), torch.bfloat16, False),
    "int4-zeros": (WeightFormat("int4", 64), torch.float16, True),
    "int4-128": (WeightFormat("int4", 128), torch.float16, False),
    "int4-16": (WeightFormat("int4", 16), torch.float32, True),
    "nvfp4": (WeightFormat("nvfp4", 16), None, False),
    "mxfp4": (WeightFormat("mxfp4", 32), None, False),
}


def four_bits(name, shape):
    """Any bits may be stored, so none is derived from a float weight."""
    stored, scale_dtype, asymmetric = FOUR_BITS[name]
    *rows, inputs = shape
    assert inputs % stored.group == 0
    groups = *rows, inputs // stored.group
    values = torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8)
    sizes = (0.5 + torch.rand(groups)) / (4 * inputs**0.5)
    if stored.kind == "mxfp4":
        return Quantized(values, (sizes.log2().round() + 127).to(torch.uint8), stored)
    if stored.kind == "nvfp4":
        row_scales = 2 ** torch.empty(*rows, 1).uniform_(-9, 3) / inputs**0.5  # the largest make subnormal scales
        return Quantized(values, (sizes / row_scales).to(FP8).view(torch.uint8), stored, row_scales=row_scales)
    zeros = torch.randint(17, groups, dtype=torch.uint8) if asymmetric else None
    return Quantized(values, (sizes * torch.randn(groups).sign()).to(scale_dtype), stored, zeros)


def matrix(outputs, inputs, *, bias=False, gated=False, stack=(), dtype=torch.bfloat16):
    """`dtype` may also be "int8", "fp8" or a key of FOUR_BITS."""
    rows = 2 * outputs if gated else outputs
    if dtype in FOUR_BITS:
        weight = four_bits(dtype, (*stack, rows, inputs))
    else:
        weight = torch.randn(*stack, rows, inputs) / inputs**0.5
        weight = quantize(weight, dtype) if isinstance(dtype, str) else weight.to(dtype)
    return Unpacked(weight, torch.randn(rows) if bias else None, gated)


def norm(width, *, centered=False, groups=1):
    return Norm(1 + 0.3 * torch.randn(width), 1e-5, centered, groups)


def mlp(width, inner, **options):
    return MLP(matrix(inner, width, gated=True, **options), matrix(width, inner, **options))


def experts(width, inner, count, top_k, *, router_bias=False, dtype=torch.bfloat16):
    router = matrix(count, width, bias=router_bias, dtype=torch.bfloat16 if isinstance(dtype, str) else dtype)
    return Experts(router, mlp(width, inner, stack=(count,), dtype=dtype), top_k)


def attention(heads, kv_heads, head_dim, *, window=None, rope=None, qk_norm=None):
    """`rope` is "halves" or "interleaved", and `qk_norm` is "rms" or "centered"."""
    frequencies = 10000 ** -(torch.arange(0, head_dim, 2) / head_dim)
    normed = heads + kv_heads
    return Attention(
        heads,
        kv_heads,
        head_dim,
        1.3 / head_dim**0.5,
        window,
        rope and Rope(frequencies, rope == "interleaved"),
        qk_norm and norm(normed * head_dim, centered=qk_norm == "centered", groups=normed),
    )


def mamba(heads, head_dim, groups, state_size, *, taps=4, dt_limit=(0.0, float("inf"))):
    """The heads range from those that remember hundreds of tokens to those that forget at once."""
    channels = heads * head_dim + 2 * groups * state_size
    conv = torch.randn(taps, channels) / taps**0.5, 0.3 * torch.randn(channels)
    a = -torch.logspace(-2, 1.5, heads)
    return Mamba(heads, head_dim, groups, state_size, *conv, torch.randn(heads) - 1, dt_limit, a, torch.randn(heads))


def delta_net(heads, head_dim, groups, state_size, *, taps=4, conv_bias=0.0):
    """A large `conv_bias` makes the keys nearly parallel, which is the hardest system to solve."""
    like = vars(mamba(heads, head_dim, groups, state_size, taps=taps))
    like |= dict(conv_bias=torch.full_like(like["conv_bias"], conv_bias))
    del like["d"]
    return DeltaNet(**like, norm=norm(heads * head_dim, groups=heads))


def chosen_experts(tokens, width, inner, count, top_k, *, gated, dtype=torch.bfloat16):
    """The arguments of `run_experts` after x."""
    stored = dict(stack=(count,), dtype=dtype)
    stack = MLP(matrix(inner, width, gated=gated, **stored), matrix(width, inner, **stored))
    return stack, torch.rand(tokens, count).topk(top_k).indices.int(), torch.rand(tokens, top_k)


def sampling(settings):
    """From one (temperature, top_k, top_p) a row, with random seeds and positions."""
    temperature, top_k, top_p = zip(*settings, strict=True)
    seeds = torch.randint(-(2**31), 2**31, (2, len(settings))).int()
    return Sampling(
        torch.tensor(temperature, dtype=torch.float32),
        torch.tensor(top_k, dtype=torch.int32),
        torch.tensor(top_p, dtype=torch.float32),
        seeds[0].clone(),
        seeds[1].clone(),
        torch.randint(0, 100_000, (len(settings),)).int(),
    )
