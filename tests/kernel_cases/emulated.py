"""The C kernels for other processors than the host: for x86's by the compiler's flags, and for Arm's under qemu."""

import contextlib
import ctypes
import mmap
import platform
import shutil
import struct
import subprocess
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch
from weakref import WeakValueDictionary

import pytest

from plait_kernels.cpu import backend, library
from plait_kernels.cpu.build import FLAGS, SOURCES
from plait_kernels.cpu.library import _ffi

X86 = {  # what is taken from the host, and a macro that must be left
    "avx-vnni": ("-mno-avx512f", "__AVXVNNI__"),
    "avx2": ("-mno-avx512f -mno-avxvnni", "__AVX2__"),
    "sse": ("-mno-avx", "__SSE2__"),
}
ARM = {"neon": "cortex-a53", "dotprod": "neoverse-n1"}  # qemu refuses the instructions that such a core lacks
C_BUILDS = ["c", *(pytest.param(name, marks=pytest.mark.slow) for name in (*X86, *ARM))]  # "c" is the host's own
_ARM_COMPILER = "aarch64-linux-gnu-gcc"
_THREADS = 2  # with one, no task would go through the pool
_ADDRESS = 0x20_0000_0000  # of the operands, in the emulated process
_SIZE = 1 << 30  # untouched, it costs nothing


@contextlib.contextmanager
def kernels_for(processor, folder):
    if processor == "c":
        yield backend.CpuKernels(threads=_THREADS)
        return
    if platform.machine() != "x86_64":
        pytest.skip("the host is no x86")
    if processor in X86:
        flags, needed = X86[processor]
        macros = subprocess.check_output(f"cc {flags} -march=native -dM -E -x c /dev/null".split(), text=True)
        assert "__AVX512F__" not in macros
        if needed not in macros:
            pytest.skip(f"the host has no {processor}")
        yield backend.CpuKernels(f"cc {flags}", folder, _THREADS)
        return
    if not (shutil.which(_ARM_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip("it takes Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    kernels = backend.CpuKernels()
    with _start_qemu(ARM[processor], folder) as process:
        remote = kernels._c = _RemoteLibrary(kernels._c, process, folder / "operands")
        remote.plait_start_threads(_THREADS)
        with patch.object(backend, "address", remote.address), patch.object(library, "address", remote.address):
            yield kernels


def _start_qemu(core, folder):
    compiler = _ARM_COMPILER, f"-mcpu={core}"
    subprocess.run([*compiler, *FLAGS, *SOURCES.glob("*.c"), "-o", folder / "kernels.so", "-lm"], check=True)
    subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-o", folder / "caller"], check=True)
    with (folder / "operands").open("wb") as file:
        file.truncate(_SIZE)
    qemu = "qemu-aarch64", "-cpu", core, "-L", "/usr/aarch64-linux-gnu"
    arguments = folder / "kernels.so", folder / "operands", str(_ADDRESS), str(_SIZE)
    return subprocess.Popen([*qemu, folder / "caller", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class _RemoteLibrary:
    """Copies all that a call's pointers reach to the emulated process, and back. Structs are alike on both."""

    def __init__(self, local, process, operands):
        self._local = local  # tells the signatures
        self._process = process
        with operands.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._tensors = defaultdict(WeakValueDictionary)  # by address, then by id
        self._address = library.address

    def address(self, tensor):
        if tensor is not None:
            self._tensors[tensor.data_ptr()][id(tensor)] = tensor
        return self._address(tensor)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name, arguments):
        self._used = 0
        self._sent = {}  # by local address: the place in the file, and the bytes
        integers, reals = [], []
        for kind, argument in zip(_ffi.typeof(getattr(self._local, name)).args, arguments, strict=True):
            if kind.cname == "double":
                reals.append(argument)
            else:
                integers.append(self._send(kind, argument) if kind.kind == "pointer" else argument)
        integers += [0] * (12 - len(integers))
        self._process.stdin.write(struct.pack("64s12qd", name.encode(), *integers, *(reals or [0])))
        self._process.stdin.flush()
        reply = self._process.stdout.read(8)
        assert reply, f"{name} ended qemu with status {self._process.wait()}"
        for local, (place, before) in self._sent.items():
            if (after := self._memory[place : place + len(before)]) != before:
                ctypes.memmove(local, after, len(after))
        return struct.unpack("q", reply)[0]

    def _send(self, kind, pointer):
        """The address of a copy, in the emulated process."""
        local = int(_ffi.cast("uintptr_t", pointer))
        if not local:
            return 0
        if kind.item.kind == "struct":
            copy = bytearray(ctypes.string_at(local, _ffi.sizeof(kind.item)))
            for name, field in kind.item.fields:
                if field.type.kind == "pointer":
                    struct.pack_into("q", copy, field.offset, self._send(field.type, getattr(pointer, name)))
            return _ADDRESS + self._append(copy)
        if local not in self._sent:
            content = ctypes.string_at(local, max(tensor.nbytes for tensor in self._tensors[local].values()))
            self._sent[local] = self._append(content), content
        return _ADDRESS + self._sent[local][0]

    def _append(self, content):
        place = self._used
        self._memory[place : place + len(content)] = content
        self._used += len(content) // 64 * 64 + 64
        return place
