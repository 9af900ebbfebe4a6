"""Sources of named tensors: safetensors files, a pickled state dict, or random numbers."""

import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plait_kernels.quantization import FP8
from plait_models.errors import LoadError
from plait_models.files import SAFETENSORS, indexed_files, unindexed_files
from plait_models.regrouping import Packed
from plait_models.sharding import Parts

Shape = tuple[int, ...]
Progress = Callable[[int, int], None]  # parameters read, parameters in all
_PARAMETERS_A_MAPPING = 1 << 25
_LOOKS_PACKED = (
    "; it is packed as by ModelOpt, so its weight_scale or weight_scale_2 is missing or damaged, "
    "or neither config.json nor hf_quant_config.json names its scheme"
)


class Weights(ABC):
    """Hands out slices of tensors, and remembers which were asked for."""

    def __init__(self, folder: Path, shapes: dict[str, Shape]) -> None:
        self.folder = folder
        self.shapes = shapes
        self.progress: Progress = lambda done, total: None
        self.scale_block: tuple[int, int] | None = None  # of FP8 weights, unless a scale is a row's or a matrix's
        self.has_packed = False  # `read_packed` gives some weights
        self._unread = {name: prod(shape) for name, shape in shapes.items()}
        self._total = sum(self._unread.values())
        self._done = 0
        self._stored_names: dict[str, str] = {}

    def rename(self, prefixes: Iterable[tuple[str, str]]) -> None:
        """From now on, the tensors that are stored under the first prefix of a pair go by the second."""
        for old, new in prefixes:
            for stored in [name for name in self.shapes if name.startswith(old)]:
                name = new + stored.removeprefix(old)
                if name in self.shapes:
                    raise LoadError(f"{self.folder} has both {stored} and {name}; keep only the files of one model")
                self._stored_names[name] = stored
                self.shapes[name] = self.shapes.pop(stored)
                self._unread[name] = self._unread.pop(stored, 0)

    def read(self, name: str, shape: Shape, dim: int = 0, parts: Sequence[range] | None = None) -> Tensor:
        """The concatenated `parts` along `dim`, or all, of a tensor that must have this shape."""
        whole = self._open(name, shape)
        parts = parts or [range(shape[dim])]
        slices = [whole[(*[slice(None)] * dim, slice(part.start, part.stop))] for part in parts]
        if slices[0].dtype == FP8 and (scale_name := self._scale_name(name)):
            scales = self._scales(name, scale_name).expand(shape)
            slices = [
                each.float() * scales.narrow(dim, part.start, len(part))
                for each, part in zip(slices, parts, strict=True)
            ]
        if slices[0].dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise LoadError(
                f"{self.folder}: tensor {name} is {slices[0].dtype}, which is supported only as FP8 with a scale, "
                "or in a 4-bit scheme that the quantization_config of config.json names"
            )
        self._mark_read(name)
        return torch.cat(slices, dim) if len(slices) > 1 else slices[0]

    def read_packed(self, name: str, shape: Shape, rows: Parts = None, columns: Parts = None) -> Packed | None:
        """These parts of a weight, if it is stored in 4 bits."""
        return None

    def as_stored(self, name: str, shape: Shape | None = None) -> Tensor:
        """A whole tensor of any type, mapped rather than copied. It does not count as read."""
        tensor: Tensor = self._open(name, self.shapes.get(name, ()) if shape is None else shape)[...]
        return tensor

    def row_scales(self, name: str) -> Tensor | None:
        """[..., outputs, 1] of a weight that is stored in FP8 with a scale for each row, or one for all."""
        scale_name = self._scale_name(name)
        if scale_name is None or self.scale_block:
            return None
        return self._scales(name, scale_name).expand(*self.shapes[name][:-1], 1)

    def read_integers(self, name: str, count: int) -> Tensor:
        """[count] int64"""
        integers = self._open(name, (count,))[:]
        if integers.dtype not in (torch.int32, torch.int64):
            raise LoadError(f"{self.folder}: tensor {name} is {integers.dtype}, but int32 or int64 is expected")
        self._mark_read(name)
        return integers.long()

    def middle_row(self, name: str) -> Tensor:
        """A vector of a tensor as it is stored, in fp32. It does not count as read."""
        shape = self.shapes[name]
        middle = tuple(slice(size // 2, size // 2 + 1) for size in shape[:-1])
        row: Tensor = self._open(name, shape)[middle or ...]
        return row.flatten().float()

    def check_all_read(self, spare: Callable[[str], bool] = lambda name: False) -> None:
        # Old Llama files store RoPE's frequencies, and a layer of width 0 is stored as empty tensors.
        extra = sorted(n for n, size in self._unread.items() if size and not n.endswith(".inv_freq") and not spare(n))
        if extra:
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise LoadError(f"{self.folder}: unexpected tensor {extra[0]}{more}, for which config.json has no place")

    def _scale_name(self, name: str) -> str | None:
        """transformers says `_scale_inv`, but multiplies by it all the same."""
        return next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self.shapes), None)

    def _scales(self, name: str, scale_name: str) -> Tensor:
        """In fp32, in a shape that broadcasts to the weight's."""
        *stack, outputs, inputs = self.shapes[name]
        stored = self.shapes[scale_name]
        scales = self._open(scale_name, stored)[...]
        if not scales.is_floating_point():
            raise LoadError(f"{self.folder}: tensor {scale_name} is {scales.dtype}, but a scale must be a float")
        scales = scales.float()
        self._mark_read(scale_name)
        block = self.scale_block
        if block and stored == (*stack, -(-outputs // block[0]), -(-inputs // block[1])):
            return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :outputs, :inputs]
        # A grid of blocks can happen to have as many scales as the weight has rows.
        is_grid = len(stored) == len(stack) + 2 and min(stored[-2:]) > 1
        if not block and not is_grid and scales.numel() in (1, prod(stack), prod(stack) * outputs):
            return scales.reshape(*stack, -1, 1) if scales.numel() > 1 else scales.reshape(1)
        raise LoadError(f"{self.folder}: tensor {scale_name} has shape {list(stored)}, which does not fit its weight")

    def _mark_read(self, name: str) -> None:
        self._done += self._unread.pop(name, 0)
        self.progress(self._done, self._total)

    def _check(self, name: str, shape: Shape) -> None:
        if name not in self.shapes:
            stem = name.removesuffix("weight")
            packed = next((each for each in (f"{name}_packed", f"{stem}qweight") if each in self.shapes), None)
            hint = f"; there is {packed}, but no quantization_config in config.json names its scheme" if packed else ""
            raise LoadError(f"{self.folder}: tensor {name} is missing{hint}")
        if (found := self.shapes[name]) != shape:
            is_packed = 2 * prod(found) == prod(shape) and self.as_stored(name).dtype == torch.uint8
            hint = _LOOKS_PACKED if is_packed else ""
            raise LoadError(
                f"{self.folder}: tensor {name} has shape {list(found)}, but {list(shape)} is expected{hint}"
            )

    @abstractmethod
    def _open(self, name: str, shape: Shape) -> Any:
        """Something that gives a tensor when sliced."""


@dataclass
class _Mapping:
    path: Path
    file: Any
    parameters: int = 0  # of the tensors that it has handed out


class SafetensorsWeights(Weights):
    def __init__(self, folder: Path, files: Sequence[Path], *, indexed: bool = True) -> None:
        """With no index to say that the files belong together, they may be several versions of a model."""
        self._files: dict[str, Path] = {}
        self._mapping: _Mapping | None = None
        shapes = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                state = "is truncated or damaged" if path.exists() else "is missing"
                raise LoadError(f"{path} {state} ({error}); download it again") from error
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name in shapes and not indexed:
                    raise LoadError(
                        f"{folder}: tensor {name} is in both {self._files[name].name} and {path.name}; "
                        "keep only the files of one model"
                    )
                self._files[name] = path
                shapes[name] = tuple(file.get_slice(name).get_shape())
        super().__init__(folder, shapes)

    def _open(self, name: str, shape: Shape) -> Any:
        """A lasting mapping would keep the whole file resident beside the packed weights.

        A new one for each tensor would parse the header each time, and with experts that lists thousands of tensors.
        """
        self._check(name, shape)
        stored = self._stored_names.get(name, name)
        path = self._files[stored]
        mapping = self._mapping
        if mapping is None or mapping.path != path:
            mapping = _Mapping(path, safe_open(path, "pt"))
        mapping.parameters += prod(shape)
        self._mapping = mapping if mapping.parameters < _PARAMETERS_A_MAPPING else None
        return mapping.file.get_slice(stored)


class PickledWeights(Weights):
    """The original EAGLE and Medusa drafts come as pickled state dicts."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self._tensors = {name: tensor for path in files for name, tensor in _unpickle(path).items()}
        super().__init__(folder, {name: tuple(tensor.shape) for name, tensor in self._tensors.items()})

    def _open(self, name: str, shape: Shape) -> Any:
        self._check(name, shape)
        return self._tensors[self._stored_names.get(name, name)].detach()


class RandomWeights(Weights):
    """Weights for benchmarks, the same on every rank. They keep activations finite and expert routing varied."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder, {})
        self._device = device

    def read_integers(self, name: str, count: int) -> Tensor:
        """As token ids or as offsets from their places, these name distinct tokens of the vocabulary."""
        return torch.zeros(count, dtype=torch.int64) if name == "d2t" else torch.arange(count)

    def _open(self, name: str, shape: Shape) -> Any:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, device=self._device)
        if "norm" in name or name.endswith(".D"):
            return tensor.fill_(1)
        if name.endswith(".A_log"):
            return tensor.uniform_(1, 16, generator=generator).log_()
        if name.endswith(".dt_bias"):
            return tensor.uniform_(-6, -2, generator=generator)
        return tensor.normal_(0, 0.02, generator=generator)


def find_weights(folder: Path, ways: Sequence[Sequence[str]] = SAFETENSORS) -> Weights | None:
    """The first of the `ways` to store a checkpoint that the folder has, or else all its safetensors files."""
    for main, *_ in ways:
        if (path := folder / main).exists():
            files = [folder / name for name in indexed_files(path)] if path.suffix == ".json" else [path]
            return (SafetensorsWeights if ".safetensors" in main else PickledWeights)(folder, files)
    files = [folder / name for name in unindexed_files(path.name for path in folder.glob("*"))]
    return SafetensorsWeights(folder, files, indexed=False) if files else None


def _unpickle(path: Path) -> dict[str, Tensor]:
    """`weights_only` runs nothing from the file. Mapping it keeps the tensors out of each shard's own memory."""
    advice = "Plait reads only a pickled dict of named tensors"
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling can raise anything
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise LoadError(f"{path} holds a Python object ({refused[1]}); {advice}") from error
        state = "is truncated or damaged" if path.exists() else "is missing"
        raise LoadError(f"{path} {state}; download it again") from error
    if not isinstance(stored, dict):
        raise LoadError(f"{path} holds an object of type {type(stored).__name__}; {advice}")
    for name, value in stored.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise LoadError(f"{path} holds an entry {name!r} of type {type(value).__name__}; {advice}")
    return stored
