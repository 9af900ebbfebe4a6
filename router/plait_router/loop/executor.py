"""What the engine needs of whatever runs its steps: shards over gRPC, or a runner in this process."""

from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

from plait_proto import shard_pb2 as pb

AdapterParts = Callable[[], Iterator[pb.AdapterPart]]  # each call begins anew, and a part may wait for the disk


class ShardError(Exception):
    """A shard refused a call, hangs, or is gone."""


class Executor(Protocol):
    """It serves one session: `info`, then `warm_up`, then steps. Any failure is a `ShardError`, and ends it."""

    async def info(self) -> pb.InfoReply:
        """Wait until the model has loaded, and describe it."""

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        """Allocate the caches, and say how large they are."""

    async def send(self, request: pb.StepRequest) -> None:
        """Start a step, without waiting for it."""

    async def receive(self, number: int) -> pb.StepReply:
        """The reply to the oldest step that has none."""

    async def load_adapter(self, parts: AdapterParts) -> str:
        """Send it to every shard, while steps go on. Return why one refuses it, or nothing."""

    async def unload_adapter(self, number: int) -> None: ...

    async def healthy(self) -> bool: ...

    async def watch(self, health_seconds: float, step_seconds: float) -> NoReturn:
        """Raise `ShardError` once a shard does not answer, or a step does not end."""

    async def close(self) -> None: ...
