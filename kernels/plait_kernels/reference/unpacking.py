"""The reference, on another back end's weights. It judges that back end's ops, and stands in for those that fail."""

from dataclasses import replace

from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.interface import Kernels
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Matrix, Norm
from plait_kernels.reference.backend import ReferenceKernels


class UnpackingReference(ReferenceKernels):
    """Each call widens its weights anew, so no fp32 copy of the model is kept."""

    def __init__(self, owner: Kernels) -> None:
        super().__init__(owner.device, owner.state_dtype)
        self.kv_dtype = owner.kv_dtype
        self._owner = owner

    def embed(self, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
        return super().embed(tokens, self._owner.unpack(table), first_token, scale)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return super().linear(x.float(), self._owner.unpack(matrix), norm=norm, residual=residual, scale=scale)

    def feed_forward(
        self,
        x: Tensor,
        mlp: MLP | None,
        experts: Experts | None,
        *,
        norm: Norm,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        if mlp:
            mlp = self._unpack_mlp(mlp)
        if experts:
            experts = replace(experts, router=self._owner.unpack(experts.router), stack=self._unpack_mlp(experts.stack))
        return super().feed_forward(x, mlp, experts, norm=norm, residual=residual, scale=scale)

    def run_experts(
        self, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, *, residual: Tensor | None = None
    ) -> Tensor:
        return super().run_experts(x, self._unpack_mlp(stack), chosen, shares, residual=residual)

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        return super().attention(qkv.float(), layer, batch, cache)

    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        return super().mamba(projected.float(), layer, batch, cache)

    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch, cache: MambaCache) -> Tensor:
        return super().delta_net(projected.float(), layer, batch, cache)

    def _unpack_mlp(self, mlp: MLP) -> MLP:
        return MLP(self._owner.unpack(mlp.gate_up), self._owner.unpack(mlp.down))
