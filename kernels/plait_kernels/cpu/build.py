"""Compiles the C sources for this host, once."""

import contextlib
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plait_kernels.interface import KernelsUnavailable

SOURCES = Path(__file__).parent
# No -ffast-math: sums keep their order, and masks rely on infinities.
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", "-pthread", "-shared", "-fPIC")


def build_library(compiler: str, cache: Path | None) -> Path:
    """The shared library, from the cache if this compiler has built these sources for this processor before."""
    command = [*shlex.split(compiler), *FLAGS, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    # The predefined macros name the compiler's version and every instruction set that "native" stands for.
    identity = hashlib.sha256(" ".join(command).encode() + _run([*command, "-dM", "-E", "-x", "c", "-"]))
    for source in sorted(SOURCES.glob("*.[ch]")):
        identity.update(source.read_bytes())
    folder = cache or Path.home() / ".cache" / "plait"
    prefix = f"kernels-{identity.hexdigest()[:16]}"
    try:
        return _find_intact(folder, prefix) or _compile(command, folder, prefix)
    except OSError as error:
        raise KernelsUnavailable(f"cannot write the C kernels to {folder}: {error.strerror}") from error


def _find_intact(folder: Path, prefix: str) -> Path | None:
    """A full disk or a crash can cut a file, and loading a cut library ends the process with a bus error."""
    for library in sorted(folder.glob(f"{prefix}-*.so")):
        with contextlib.suppress(OSError):
            if library.name == _name_with_checksum(library, prefix):
                return library
    return None


def _compile(command: list[str], folder: Path, prefix: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # shards may build at the same time
        built = Path(scratch) / "kernels.so"
        objects = {source: Path(scratch) / f"{source.stem}.o" for source in sorted(SOURCES.glob("*.c"))}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, ([*command, "-c", str(source), "-o", str(to)] for source, to in objects.items())))
        _run([*command, *map(str, objects.values()), "-o", str(built), "-lm"])
        return built.replace(folder / _name_with_checksum(built, prefix))


def _name_with_checksum(library: Path, prefix: str) -> str:
    return f"{prefix}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _run(command: list[str]) -> bytes:
    try:
        result = subprocess.run(command, input=b"", capture_output=True)
    except OSError as error:
        raise KernelsUnavailable(f"cannot run the C compiler {command[0]!r}: {error.strerror}") from error
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or [f"exit status {result.returncode}"]
        raise KernelsUnavailable(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return result.stdout
