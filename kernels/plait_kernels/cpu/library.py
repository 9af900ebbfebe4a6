"""Calls the C library. cffi reads its signatures and its structs from library.h, as the compiler does."""

import functools
import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from cffi import FFI
from torch import Tensor

from plait_kernels.interface import KernelsUnavailable

HEADER = Path(__file__).with_name("library.h")

Pointer = Any  # of cffi's

_ffi = FFI()
_ffi.cdef(HEADER.read_text())
_NULL = _ffi.NULL


def load_library(path: Path) -> Any:
    try:
        # cffi closes the library as Python exits, while the library's threads may still run in its code.
        return _ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise KernelsUnavailable(f"cannot load the C kernels: {error}") from error


def address(tensor: Tensor | None) -> Pointer:
    if tensor is None:
        return _NULL
    assert tensor.is_contiguous()
    return _NULL + tensor.data_ptr()  # a `void *`, in a fraction of the time that `cast` takes


class Structs:
    """Each operand's C struct, built on first use and kept while the operand lives."""

    def __init__(self) -> None:
        self._built: WeakKeyDictionary[Any, Pointer] = WeakKeyDictionary()

    def address(self, operand: Any) -> Pointer:
        if operand is None:
            return _NULL
        struct = self._built.get(operand)
        if struct is None:
            struct = self._built[operand] = self._build(operand)
        return struct

    def _build(self, operand: Any) -> Pointer:
        operand_type: type = type(operand)
        pointer_type, fields = _struct_for(operand_type)
        struct = _ffi.new(pointer_type)  # all zeros
        for name, field in fields:
            value = getattr(operand, name)
            if isinstance(value, Tensor):
                setattr(struct, name, address(value))
            elif isinstance(value, (int, float, tuple)):
                setattr(struct, name, value)
            elif isinstance(value, str):
                setattr(struct, name, field.type.relements[value])
            elif value is not None:
                setattr(struct, name, self.address(value))
        return struct


@functools.cache
def _struct_for(operand_type: type) -> tuple[Any, list[tuple[str, Any]]]:
    """The pointer type and the named fields of the struct that is named after this class, or after a base of it."""
    declared, _, _ = _ffi.list_types()
    for each in operand_type.__mro__:
        if each.__name__ in declared:
            return _ffi.typeof(f"{each.__name__} *"), _ffi.typeof(each.__name__).fields or []
    raise TypeError(f"{HEADER.name} has no struct for a {operand_type.__name__}")
