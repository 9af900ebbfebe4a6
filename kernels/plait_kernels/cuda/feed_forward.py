"""The feed-forward op: a dense MLP, experts, or both."""

import torch
from torch import Tensor

from plait_kernels.cuda import experts_few, experts_grouped, experts_merged
from plait_kernels.cuda.linear import run_mlp
from plait_kernels.cuda.norms import norm_facts
from plait_kernels.cuda.weights import scheme
from plait_kernels.operands import MLP, Experts, Norm
from plait_kernels.variants import Selector


def feed_forward(
    selector: Selector,
    x: Tensor,
    mlp: MLP | None,
    experts: Experts | None,
    norm: Norm,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    if experts is None:
        assert mlp is not None
        return run_mlp(selector, x, mlp, norm, residual, scale)
    variant = selector.choose(
        "experts",
        len(x),
        width=x.shape[1],
        experts=experts.router.outputs,
        top_k=experts.top_k,
        inner=experts.stack.gate_up.outputs,
        scheme=scheme(experts.stack.gate_up),
        down_scheme=_if_other(experts.stack),
        shared=mlp is not None and mlp.gate_up.outputs,
        shared_scheme=mlp is not None and scheme(mlp.gate_up),
        shared_down_scheme=mlp is not None and _if_other(mlp),
        shared_bias=mlp is not None and mlp.gate_up.bias is not None,
        router_bias=experts.router.bias is not None,
        **norm_facts(norm),
        residual=residual is not None,
        narrow_input=x.dtype != torch.float32,
    )
    if variant.name == "few":
        return experts_few.feed_forward(selector, variant, x, mlp, experts, norm, residual, scale)
    if variant.name == "merged":
        return experts_merged.feed_forward(variant, x, mlp, experts, norm, residual, scale)
    return experts_grouped.feed_forward(selector, variant, x, mlp, experts, norm, residual, scale)


def run_experts(
    selector: Selector, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, residual: Tensor | None
) -> Tensor:
    variant = selector.choose(
        "chosen_experts",
        len(x),
        width=x.shape[1],
        experts=len(stack.down.data),
        top_k=chosen.shape[1],
        inner=stack.gate_up.outputs,
        gated=stack.gate_up.gated,
        scheme=scheme(stack.gate_up),
        down_scheme=_if_other(stack),
        residual=residual is not None,
    )
    return experts_grouped.run_chosen(variant, x, stack, chosen, shares, residual)


def _if_other(mlp: MLP) -> str | bool:
    """The down projection's scheme, unless it is the up projection's."""
    return scheme(mlp.down) != scheme(mlp.gate_up) and (scheme(mlp.down) or "float")
