"""How each library stores a 4-bit weight of N outputs and K inputs. Stacked experts add a leading dimension.

| library and kind        | values                         | scales      | zeros, int32  | NVFP4's global scale |
| compressed-tensors int4 | `weight_packed` int32 [N, K/8] | [N, groups] | [N/8, groups] |                      |
| compressed-tensors FP4  | `weight_packed` uint8 [N, K/2] | [N, groups] |               | divides              |
| ModelOpt FP4            | `weight` uint8 [N, K/2]        | [N, groups] |               | multiplies           |
| GPTQ                    | `qweight` int32 [K/8, N]       | [groups, N] | [groups, N/8] |                      |
| AWQ                     | `qweight` int32 [K, N/8]       | [groups, N] | [groups, N/8] |                      |

Low nibbles come first, except in AWQ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from plait_kernels.quantization import FP8, Quantized, WeightFormat, unpack_nibbles
from plait_models.compressed import SMALLEST_GROUP, Quantization
from plait_models.errors import LoadError
from plait_models.regrouping import Packed, in_whole_groups, sorted_by_group
from plait_models.sharding import Parts, take
from plait_models.weights import Shape, Weights

_FLOATS = torch.bfloat16, torch.float16, torch.float32
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # where each of eight outputs sits in their word
_ONE_IN_EACH_NIBBLE = 0x11111111


def check_columns(where: str, inputs: int, columns: Parts) -> None:
    """That the kernels can take these columns of a 4-bit weight."""
    if inputs % SMALLEST_GROUP:
        raise LoadError(
            f"{where} has {inputs} inputs, but 4-bit weights need a multiple of {SMALLEST_GROUP}; "
            "pass a checkpoint that leaves it unquantized"
        )
    for part in columns or ():
        if part.start % SMALLEST_GROUP or part.stop % SMALLEST_GROUP:
            raise LoadError(
                f"{where} would give a shard its inputs {part.start} to {part.stop} of {inputs}, but 4-bit weights "
                f"split only at multiples of {SMALLEST_GROUP}; choose another --num-shard, or use --pipeline-stages"
            )


class Layout(ABC):
    """One weight of a checkpoint. The names of its tensors are a stem and an end."""

    ends: ClassVar[tuple[str, ...]]  # of all that it may have, the values first
    name_end: ClassVar[str] = ""  # of the weight before it was quantized
    group_index_end: ClassVar[str] = "_g_idx"

    def __init__(self, stored: Weights, stem: str, config: Quantization) -> None:
        self._stored = stored
        self._stem = stem
        self._config = config
        self.name = stem + self.name_end
        self.tensors = [stem + end for end in self.ends if self._has(end)]
        values_shape = stored.shapes[self.tensors[0]]
        if len(values_shape) < 2:
            raise self._misfit(self.ends[0])
        self.shape = (*values_shape[:-2], *self._matrix_shape(*values_shape[-2:]))

    def read(self, rows: Parts = None, columns: Parts = None) -> Packed:
        check_columns(f"{self._stored.folder}: tensor {self.name}", self.shape[-1], columns)
        weight = self._read(rows, columns)
        groups = take(self._group_index(weight), 0, columns)
        if regrouped := in_whole_groups(weight, groups):
            return Packed(regrouped)
        return sorted_by_group(weight, groups)

    @abstractmethod
    def _matrix_shape(self, height: int, width: int) -> tuple[int, int]:
        """From that of the stored values."""

    @abstractmethod
    def _read(self, rows: Parts, columns: Parts) -> Quantized:
        """The values of these rows and columns, with the scales and zeros of all columns."""

    def _group_index(self, weight: Quantized) -> Tensor:
        """[inputs] the group of each."""
        inputs = self.shape[-1]
        count = weight.scales.shape[-1]
        if self._has(self.group_index_end):
            index = self._tensor(self.group_index_end, (torch.int32, torch.int64), (inputs,)).long()
            if index.max() > 0:  # some writers leave it unset
                if index.min() < 0 or index.max() >= count:
                    raise self._error(self.group_index_end, f"names groups that are not among its {count}")
                return index
        elif self._config.act_order and count > 1:
            raise self._error(
                self.group_index_end, "is missing, but the config says desc_act or actorder, which needs it"
            )
        stated = [each.group for each in self._config.formats if each.group and each.kind == weight.format.kind]
        for size in *sorted(stated, reverse=True), inputs // count:
            if size and size % SMALLEST_GROUP == 0 and -(-inputs // size) == count:  # the last group may be short
                return torch.arange(inputs) // size
        raise self._error(self.name_end, f"has {count} scales for {inputs} inputs, which does not fit its config")

    def _has(self, end: str) -> bool:
        return self._stem + end in self._stored.shapes

    def _tensor(self, end: str, dtypes: tuple[torch.dtype, ...], shape: Shape | None = None) -> Tensor:
        tensor = self._stored.as_stored(self._stem + end, shape)
        if tensor.dtype not in dtypes:
            raise self._error(end, f"is {tensor.dtype}, but {' or '.join(map(str, dtypes))} is expected")
        return tensor

    def _group_count(self, end: str, dim: int) -> int:
        """Along this dimension of the scales."""
        shape = self._stored.shapes.get(self._stem + end, ())
        return max(shape[dim], 1) if len(shape) >= 2 else 1

    def _misfit(self, end: str) -> LoadError:
        return self._error(end, f"has shape {list(self._stored.shapes[self._stem + end])}, which does not fit")

    def _error(self, end: str, problem: str) -> LoadError:
        return LoadError(f"{self._stored.folder}: tensor {self._stem}{end} {problem}")


class _CompressedInt4(Layout):
    ends = "_packed", "_scale", "_zero_point", "_shape", "_g_idx"

    def _matrix_shape(self, height: int, width: int) -> tuple[int, int]:
        return height, 8 * width

    def _read(self, rows: Parts, columns: Parts) -> Quantized:
        *stack, outputs, _ = self.shape
        count = self._group_count("_scale", -1)
        values = _take_bytes(self._tensor("_packed", (torch.int32,)), rows, columns)
        scales = take(self._tensor("_scale", _FLOATS, (*stack, outputs, count)), -2, rows)
        zeros = None
        if self._has("_zero_point") or not any(each.symmetric for each in self._config.formats):
            zeros = take(self._zeros(count), -2, rows)
        return Quantized(values, scales, WeightFormat("int4", None), zeros)

    def _zeros(self, count: int) -> Tensor:
        *stack, outputs, _ = self.shape
        if self._stored.shapes.get(self._stem + "_zero_point") == (*stack, outputs, count) and outputs > 1:
            signed = self._tensor("_zero_point", (torch.int8,))  # as they were stored before they were packed
            return (signed + 8).to(torch.uint8)
        words = self._tensor("_zero_point", (torch.int32,), (*stack, -(-outputs // 8), count))
        return _nibbles(words.mT).mT[..., :outputs, :]


class _CompressedFp4(Layout):
    ends: ClassVar[tuple[str, ...]] = "_packed", "_scale", "_global_scale", "_g_idx"
    global_end = "_global_scale"

    def _matrix_shape(self, height: int, width: int) -> tuple[int, int]:
        return height, 2 * width

    def _read(self, rows: Parts, columns: Parts) -> Quantized:
        *leading, inputs = self.shape
        values = _take_bytes(self._tensor(self.ends[0], (torch.uint8,)), rows, columns)
        if not self._has(self.global_end) and any(each.kind == "mxfp4" for each in self._config.formats):
            exponents = self._tensor("_scale", (torch.uint8, torch.float8_e8m0fnu), (*leading, -(-inputs // 32)))
            return Quantized(values, take(exponents.view(torch.uint8), -2, rows), WeightFormat("mxfp4", 32))
        scales = take(self._tensor("_scale", (FP8,), (*leading, inputs // 16)).view(torch.uint8), -2, rows)
        return Quantized(values, scales, WeightFormat("nvfp4", 16), row_scales=take(self._row_scales(), -2, rows))

    def _row_scales(self) -> Tensor:
        return 1 / self._global_scales()

    def _global_scales(self) -> Tensor:
        """[..., outputs, 1], from one for all, for each expert, or for each expert's gate and other half."""
        *stack, outputs, _ = self.shape
        scales = self._tensor(self.global_end, _FLOATS).float()
        if scales.numel() not in (1, prod(stack), 2 * prod(stack)):
            raise self._misfit(self.global_end)
        scales = scales.reshape(*stack, -1) if scales.numel() > 1 else scales.reshape(1).expand(*stack, 1)
        return scales.repeat_interleave(outputs // scales.shape[-1], -1)[..., None]


class _ModelOptFp4(_CompressedFp4):
    ends = "", "_scale", "_scale_2"
    global_end = "_scale_2"

    def _row_scales(self) -> Tensor:
        return self._global_scales()


class _Gptq(Layout):
    ends: ClassVar[tuple[str, ...]] = "qweight", "scales", "qzeros", "g_idx"
    name_end = "weight"
    group_index_end = "g_idx"

    def _matrix_shape(self, height: int, width: int) -> tuple[int, int]:
        return width, 8 * height

    def _read(self, rows: Parts, columns: Parts) -> Quantized:
        *stack, outputs, _ = self.shape
        count = self._group_count("scales", -2)
        scales = self._tensor("scales", _FLOATS, (*stack, count, outputs)).mT
        zeros = self._zeros(self._tensor("qzeros", (torch.int32,), (*stack, count, -(-outputs // 8)))).mT
        values = self._values(self._tensor("qweight", (torch.int32,)), rows, columns)
        zeros = take(zeros[..., :outputs, :], -2, rows)
        return Quantized(values, take(scales, -2, rows), WeightFormat("int4", None), zeros)

    def _values(self, words: Tensor, rows: Parts, columns: Parts) -> Tensor:
        return _take_bytes(words.mT, rows, columns)

    def _zeros(self, words: Tensor) -> Tensor:
        """GPTQModel subtracts the ones from a whole word, so a zero of 0 borrows from the next."""
        return _nibbles(words + _ONE_IN_EACH_NIBBLE if self._config.zeros_less_one else words)


class _Awq(_Gptq):
    ends = "qweight", "scales", "qzeros"

    def _matrix_shape(self, height: int, width: int) -> tuple[int, int]:
        return 8 * width, height

    def _values(self, words: Tensor, rows: Parts, columns: Parts) -> Tensor:
        own = take(words, -2, columns)
        even, odd = (own[..., first::2, :].mT.contiguous() for first in (0, 1))  # [..., N/8, K/2]
        shifts = [4 * place for place in _AWQ_NIBBLES]
        outputs = [((even >> shift).byte() & 15) | ((odd >> shift).byte() << 4) for shift in shifts]
        return take(torch.stack(outputs, -2).flatten(-3, -2), -2, rows)

    def _zeros(self, words: Tensor) -> Tensor:
        return _nibbles(words).unflatten(-1, (-1, 8))[..., list(_AWQ_NIBBLES)].flatten(-2)


def find_layouts(stored: Weights, config: Quantization) -> Iterator[Layout]:
    """One for each 4-bit weight. The tensors' names and shapes tell which those are."""
    kinds = {each.kind for each in config.formats}
    for name, shape in stored.shapes.items():
        if config.method in ("gptq", "awq") and name.endswith(".qweight"):
            yield (_Gptq if config.method == "gptq" else _Awq)(stored, name.removesuffix("qweight"), config)
        elif config.method == "compressed-tensors" and name.endswith("_packed"):
            stem = name.removesuffix("_packed")
            is_int4 = kinds == {"int4"} or ("int4" in kinds and f"{stem}_shape" in stored.shapes)
            yield (_CompressedInt4 if is_int4 else _CompressedFp4)(stored, stem, config)
        elif config.method == "modelopt" and (scales := stored.shapes.get(f"{name}_scale")):
            is_mxfp4 = "mxfp4" in kinds and scales == (*shape[:-1], -(-shape[-1] // 16))
            if is_mxfp4 or f"{name}_scale_2" in stored.shapes:
                yield _ModelOptFp4(stored, name, config)


def _take_bytes(values: Tensor, rows: Parts, columns: Parts) -> Tensor:
    """From [..., outputs, words], where a word holds neighbouring inputs."""
    in_a_word = 2 * values.itemsize
    words = [range(part.start // in_a_word, part.stop // in_a_word) for part in columns or ()]
    return _bytes(take(take(values, -2, rows), -1, words))


def _nibbles(words: Tensor) -> Tensor:
    return unpack_nibbles(_bytes(words))


def _bytes(words: Tensor) -> Tensor:
    """Flattened first, since a dimension of size 1 may keep any stride, which `view` refuses."""
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
