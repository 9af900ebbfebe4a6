"""Starts the shard processes, notices when one ends, and leaves none behind."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from plait.errors import Fatal
from plait_server.settings import ShardSettings

_FITS_A_SOCKET_URI = re.compile(r"[\w./-]{1,64}", re.ASCII)  # the whole path may have about 100 bytes


@dataclass(frozen=True)
class RunFolder:
    """A directory that only this user can enter, shared by the launcher and its shards."""

    path: Path

    def address(self, rank: int) -> str:
        return f"unix:{self.path}/shard-{rank}"

    def last_words(self, rank: int) -> Path:
        return self.path / f"error-{rank}"

    @property
    def rendezvous(self) -> Path:
        return self.path / "rendezvous"


@dataclass(frozen=True)
class ShardProcesses:
    folder: RunFolder
    processes: list[asyncio.subprocess.Process]

    @property
    def addresses(self) -> list[str]:
        return [self.folder.address(rank) for rank in range(len(self.processes))]

    async def watch(self) -> NoReturn:
        """Raise `Fatal` when any shard ends."""
        ends = {asyncio.ensure_future(process.wait()): rank for rank, process in enumerate(self.processes)}
        ended = (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0].pop()
        rank, status = ends[ended], ended.result()
        if self.folder.last_words(rank).exists():
            raise Fatal(self.folder.last_words(rank).read_text())
        if status == -signal.SIGKILL:
            raise Fatal(f"shard {rank} was killed, perhaps for lack of memory")
        raise Fatal(f"shard {rank} ended with {signal.strsignal(-status) if status < 0 else f'status {status}'}")


@contextlib.asynccontextmanager
async def start_shards(settings: ShardSettings, threads: int | None) -> AsyncIterator[ShardProcesses]:
    parent = None if _FITS_A_SOCKET_URI.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="plait-", dir=parent) as path:
        shards, environment = ShardProcesses(RunFolder(Path(path)), []), _environment(settings.shards, threads)
        try:
            for rank in range(settings.shards):
                # A shard ends when its stdin closes, so it cannot outlive us. Its own session keeps Ctrl-C from it.
                command = sys.executable, "-P", "-m", "plait.shard_process", path, str(rank), settings.model_dump_json()
                process = await asyncio.create_subprocess_exec(
                    *command, stdin=asyncio.subprocess.PIPE, env=environment, start_new_session=True
                )
                shards.processes.append(process)
            yield shards
        finally:
            for process in shards.processes:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it runs
            for process in shards.processes:
                await process.wait()


def _environment(shards: int, threads: int | None) -> dict[str, str]:
    # The C kernels take their thread count from torch. Its own threads must not spin on their cores.
    defaults = {"OMP_NUM_THREADS": str(max(1, _cores() // shards)), "OMP_WAIT_POLICY": "passive"}
    if sys.platform == "linux":  # all ranks are on this machine, so their collectives need no open port
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return defaults | dict(os.environ) | ({"OMP_NUM_THREADS": str(threads)} if threads else {})


def _cores() -> int:
    """Physical cores that this process may use. More threads than that slow each other down badly."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError, ValueError):  # no cgroup, or no quota
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            counts.append(int(quota) // int(period))
    return min(counts)
