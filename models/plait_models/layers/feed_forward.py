"""Gated MLPs and experts, split by their inner width."""

from plait_kernels.operands import MLP, Experts
from plait_models.loader import Loader


def load_mlp(loader: Loader, width: int, inner: int, *, bias: bool = False) -> MLP:
    """Llama's and Cohere's names."""
    own = [loader.ranks.share(inner, "an MLP width")]
    gate_up = loader.by_output({"gate_proj": (inner, own), "up_proj": (inner, own)}, width, bias=bias, gated=True)
    return MLP(gate_up, loader.by_input("down_proj", (width, inner), own, bias=bias))


def load_fused_mlp(
    loader: Loader,
    width: int,
    inner: int,
    stack: tuple[int, ...] = (),
    names: tuple[str, str] = ("input_linear.weight", "output_linear.weight"),
) -> MLP:
    """Granite's names: one tensor holds the gate, then the other half."""
    own = loader.ranks.share(inner, "an MLP width")
    halves = [own, range(inner + own.start, inner + own.stop)]
    gate_up = loader.pack(loader.read(names[0], (*stack, 2 * inner, width), len(stack), halves), gated=True)
    return MLP(gate_up, loader.pack(loader.read(names[1], (*stack, width, inner), len(stack) + 1, [own])))


def load_experts(loader: Loader, width: int, inner: int, count: int, top_k: int) -> Experts:
    """Published checkpoints and transformers 5 name these tensors differently."""
    if loader.has("experts.gate_up_proj"):
        stack = load_fused_mlp(loader / "experts", width, inner, (count,), ("gate_up_proj", "down_proj"))
    else:
        stack = load_fused_mlp(loader, width, inner, (count,))
    router = "router" if loader.has("router.weight") else "router.layer"
    return Experts(loader.by_output({router: (count, None)}, width), stack, top_k)
