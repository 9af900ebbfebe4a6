"""Calls the C library: its signatures, and operands as the structs of operands.h."""

import ctypes
import dataclasses
import struct
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from plait_kernels.interface import KernelsUnavailable

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_SIGNATURES = {
    "plait_start_threads": "i",
    "plait_embed": "ppidip",
    "plait_norm": "ppiip",
    "plait_linear": "ppppdip",
    "plait_feed_forward": "pppppdiip",
    "plait_attention": "ppppiiip",
    "plait_mamba": "ppppiiiiip",
    "plait_keep_pages": "pppiiii",
    "plait_keep_rings": "pppiiiiii",
    "plait_cutoff": "ppiip",
    "plait_sample": "pppiiipp",
    "plait_candidates": "pppiiippp",
}


def load_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailable(f"cannot load the C kernels: {error}") from error
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[code] for code in signature], None
    return library


def address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_contiguous()
    return tensor.data_ptr()


class Structs:
    """Each operand's C struct, built on first use and kept while the operand lives."""

    def __init__(self) -> None:
        self._built: WeakKeyDictionary[Any, tuple[int, object]] = WeakKeyDictionary()

    def address(self, operand: Any) -> int:
        if operand is None:
            return 0
        built = self._built.get(operand)
        if built is None:
            fields = [self._encode(getattr(operand, field.name), field.type) for field in dataclasses.fields(operand)]
            memory = ctypes.create_string_buffer(b"".join(fields))
            built = self._built[operand] = ctypes.addressof(memory), memory
        return built[0]

    def _encode(self, value: Any, declared: object) -> bytes:
        if declared is float:
            return struct.pack("d", value)
        if declared == tuple[float, float]:
            return struct.pack("dd", *value)
        if isinstance(value, tuple):  # host-side copies, which C does not read
            return b""
        if isinstance(value, int):
            return struct.pack("q", value)
        return struct.pack("P", address(value) if isinstance(value, Tensor) else self.address(value))
