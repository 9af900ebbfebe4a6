"""Shows a 4-bit checkpoint under the names and shapes of the unquantized model, so that no architecture need know."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait_kernels.quantization import FP8, Quantized, WeightFormat
from plait_models.compressed import FourBits, Quantization
from plait_models.config import TensorNames
from plait_models.errors import LoadError
from plait_models.layouts import Layout, check_columns, find_layouts
from plait_models.regrouping import Packed, in_whole_groups
from plait_models.sharding import Parts, take
from plait_models.weights import RandomWeights, Shape, Weights

_STACKED_EXPERTS = re.compile(r"\.experts\.[a-z_]+\.weight$")  # a parameter of `experts`, which packing made a module
_LEVEL_SPREAD = {"int4": 4.6, "nvfp4": 2.9, "mxfp4": 2.9}  # the standard deviation of a random nibble's level


def with_packed_weights(stored: Weights, config: Quantization, names: TensorNames) -> Weights:
    """Under the names that the architecture reads."""
    stored.scale_block = config.scale_block
    stored.rename(names.aliases)
    if not config.formats:
        return stored
    if isinstance(stored, RandomWeights):
        return RandomPackedWeights(stored, config, names)
    return PackedWeights(stored, config)


class PackedWeights(Weights):
    def __init__(self, stored: Weights, config: Quantization) -> None:
        self._stored = stored
        self._layouts: dict[str, Layout] = {}
        shapes = dict(stored.shapes)
        for layout in find_layouts(stored, config):
            name = layout.name.removesuffix(".weight") if _STACKED_EXPERTS.search(layout.name) else layout.name
            for tensor in layout.tensors:
                del shapes[tensor]
            if name in shapes:
                raise LoadError(f"{stored.folder} has both {name} and {layout.tensors[0]}; keep the files of one model")
            shapes[name] = layout.shape
            self._layouts[name] = layout
        super().__init__(stored.folder, shapes)
        self.scale_block = stored.scale_block
        self.has_packed = bool(self._layouts)

    def read_packed(self, name: str, shape: Shape, rows: Parts = None, columns: Parts = None) -> Packed | None:
        if name not in self._layouts:
            return None
        layout = self._layouts[name]
        if layout.shape != shape:
            raise LoadError(
                f"{self.folder}: tensor {layout.tensors[0]} packs a weight of shape {list(layout.shape)}, "
                f"but {list(shape)} is expected"
            )
        self._mark_read(name)
        return layout.read(rows, columns)

    def read(self, name: str, shape: Shape, dim: int = 0, parts: Parts = None) -> Tensor:
        """Widens a 4-bit weight, for the few readers that need floats, such as a router."""
        by_rows = dim == len(shape) - 2
        if packed := self.read_packed(name, shape, parts if by_rows else None):
            return take(packed.widen(shape[-1]), dim, None if by_rows else parts)
        return super().read(name, shape, dim, parts)

    def middle_row(self, name: str) -> Tensor:
        return self._stored.middle_row(self._layouts[name].tensors[0] if name in self._layouts else name)

    def check_all_read(self, spare: Callable[[str], bool] = lambda name: False) -> None:
        super().check_all_read(lambda name: spare(name) or self._is_filler_bias(name))

    def _is_filler_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros if the model has none."""
        beside_packed = name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._layouts
        return beside_packed and not self.as_stored(name).any()

    def _open(self, name: str, shape: Shape) -> Any:
        return self._stored._open(name, shape)


class RandomPackedWeights(Weights):
    """Random nibbles for the modules that the config quantizes, about as large as the floats that they replace."""

    def __init__(self, floats: RandomWeights, config: Quantization, names: TensorNames) -> None:
        super().__init__(floats.folder, {})
        self.has_packed = True
        self._floats = floats
        self._config = config
        self._names = names

    def read_packed(self, name: str, shape: Shape, rows: Parts = None, columns: Parts = None) -> Packed | None:
        module = name.removesuffix(".weight")
        stated = None if module == self._names.embedding else self._config.format_of(self._spellings(module))
        if stated is None:
            return None
        inputs = shape[-1]
        check_columns(f"{self.folder}: tensor {name}", inputs, columns)
        groups = torch.arange(inputs) // (stated.group or inputs)
        weight = self._random(name, shape, stated).map(lambda tensor: take(tensor, -2, rows))
        values = take(weight.values, -1, [range(part.start // 2, part.stop // 2) for part in columns or ()])
        regrouped = in_whole_groups(replace(weight, values=values), take(groups, 0, columns))
        assert regrouped is not None
        return Packed(regrouped)

    def _spellings(self, module: str) -> Sequence[str]:
        """A config may name experts one by one, and use the prefixes of the files."""
        ours = module, re.sub(r"\.experts\.(gate_)?", ".experts.0.", module)
        aliases = ("", ""), *self._names.aliases
        return [old + name.removeprefix(new) for name in ours for old, new in aliases if name.startswith(new)]

    def _random(self, name: str, shape: Shape, stated: FourBits) -> Quantized:
        *leading, inputs = shape
        sample = self._open(name, (64, inputs))
        generator = torch.Generator(sample.device).manual_seed(zlib.crc32(name.encode()))

        def between(low: int, high: int, width: int) -> Tensor:
            size = (*leading, width)
            return torch.randint(low, high + 1, size, generator=generator, dtype=torch.uint8, device=sample.device)

        values = between(0, 255, inputs // 2)
        count = -(-inputs // (stated.group or inputs))
        factors = between(6, 10, count) / 8
        scale = sample.std() / _LEVEL_SPREAD[stated.kind]
        weight_format = WeightFormat(stated.kind, stated.group)
        if stated.kind == "nvfp4":
            row_scales = scale.repeat(*leading, 1)
            return Quantized(values, factors.to(FP8).view(torch.uint8), weight_format, row_scales=row_scales)
        if stated.kind == "mxfp4":
            return Quantized(values, ((scale * factors).log2().round() + 127).to(torch.uint8), weight_format)
        signs = 1 - 2 * between(0, 1, count).float()  # or the weights' mean would be half a level below 0
        zeros = None if stated.symmetric else between(7, 9, count)
        return Quantized(values, (scale * factors * signs).bfloat16(), weight_format, zeros)

    def _open(self, name: str, shape: Shape) -> Any:
        return self._floats._open(name, shape)
