"""The executor whose shards are other processes. It speaks to them over gRPC, as if they were one."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import grpc

from plait_proto import shard_pb2 as pb
from plait_proto import shard_pb2_grpc
from plait_router.loop.executor import AdapterParts, ShardError

log = logging.getLogger(__name__)

_READY_SECONDS = 5
_SECONDS_BETWEEN_CHECKS = 1
_SECONDS_BETWEEN_NOTICES = 15
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel does not inherit a dead connection
    # Shards listen only once they have loaded. Notice that soon.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


@dataclass(frozen=True)
class Remote:
    """Shards that others have started, on TCP."""

    addresses: tuple[str, ...]
    secret: str = field(repr=False)
    authority: bytes | None = None  # with this certificate, in PEM, connections use TLS


class GrpcExecutor:
    def __init__(self, addresses: Sequence[str], remote: Remote | None = None) -> None:
        tls = grpc.ssl_channel_credentials(remote.authority) if remote and remote.authority else None
        self._channels = [
            grpc.aio.secure_channel(address, tls, _OPTIONS) if tls else grpc.aio.insecure_channel(address, _OPTIONS)
            for address in addresses
        ]
        self._stubs = [shard_pb2_grpc.ShardStub(channel) for channel in self._channels]
        self._names = [f"shard {address if remote else index}" for index, address in enumerate(addresses)]
        self._metadata = (("secret-bin", remote.secret.encode()),) if remote else ()
        self._streams: list[Any] = []
        self._speaker = 0  # the one that has the results: the last stage's first
        self._step_began: float | None = None

    async def info(self) -> pb.InfoReply:
        """Waits until every shard has loaded, and checks that they are one group."""
        replies = await _all(*map(self._fresh_info, range(len(self._stubs))))
        ranks = [reply.rank for reply in replies]
        if sorted(ranks) != list(range(replies[0].ranks)):
            raise ShardError(f"the group has {replies[0].ranks} shards, but --shards names those of ranks {ranks}")
        ranks_in_a_stage = len(ranks) // replies[0].stages
        self._speaker = ranks.index(len(ranks) - ranks_in_a_stage)
        speaker = replies[self._speaker]
        for name, reply in zip(self._names, replies, strict=True):
            if differing := _first_difference(reply, speaker):
                speaker_name = self._names[self._speaker]
                raise ShardError(f"{name} and {speaker_name} differ in their {differing}; start them alike")
        return speaker

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        request.session = secrets.token_hex(8)
        reply: pb.WarmupReply = await self._call_all("Warmup", request)
        self._streams = [stub.Step(metadata=self._metadata) for stub in self._stubs]
        return reply

    async def healthy(self) -> bool:
        try:
            with _unless_closed():
                await self._call_all("Health", pb.HealthRequest(), timeout=_READY_SECONDS)
        except ShardError:
            return False
        return True

    async def load_adapter(self, parts: AdapterParts) -> str:
        """A refusal is a reply, so the others are awaited too, and none is left loading."""
        with _unless_closed():
            replies = await _all(
                *(self._call(at, "LoadAdapter", _in_threads(parts())) for at in range(len(self._stubs)))
            )
        return next((reply.refusal for reply in replies if reply.refusal), "")

    async def unload_adapter(self, number: int) -> None:
        with _unless_closed():
            await self._call_all("UnloadAdapter", pb.UnloadAdapterRequest(number=number))

    async def watch(self, health_seconds: float, step_seconds: float) -> NoReturn:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            await self._call_all("Health", pb.HealthRequest(), timeout=health_seconds)
            if self._step_began is not None and time.monotonic() - self._step_began > step_seconds:
                raise ShardError(f"a step has taken over {step_seconds:g} s, which is --step-timeout")

    async def send(self, request: pb.StepRequest) -> None:
        await self._on_streams(lambda stream: stream.write(request))

    async def receive(self, number: int) -> pb.StepReply:
        replies: list[pb.StepReply] = await self._on_streams(lambda stream: stream.read())
        for name, reply in zip(self._names, replies, strict=True):
            if not isinstance(reply, pb.StepReply) or reply.number != number:
                raise ShardError(f"{name} did not answer step {number}")
        return replies[self._speaker]

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _fresh_info(self, at: int) -> pb.InfoReply:
        noticed = time.monotonic()
        while True:
            try:
                return await self._stubs[at].Info(pb.InfoRequest(), metadata=self._metadata, timeout=_READY_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise self._failure(at, error) from error
                is_remote = bool(self._metadata)
                if is_remote and time.monotonic() - noticed > _SECONDS_BETWEEN_NOTICES:
                    log.info(f"Waiting for {self._names[at]}: {error.details()}")
                    noticed = time.monotonic()
            await asyncio.sleep(0.05)

    async def _on_streams(self, act: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        async def on(at: int) -> Any:
            try:
                return await act(self._streams[at])
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
                raise ShardError(f"{self._names[at]} failed: {await self._streams[at].details()}") from error

        self._step_began = time.monotonic()
        if len(self._streams) == 1:  # a task would add to every step's round trip
            results = [await on(0)]
        else:
            results = await _all(*map(on, range(len(self._streams))))
        self._step_began = None
        return results

    async def _call_all(self, method: str, request: object, **options: object) -> Any:
        """The speaker's reply, once all have replied."""
        replies = await _all(*(self._call(at, method, request, **options) for at in range(len(self._stubs))))
        return replies[self._speaker]

    async def _call(self, at: int, method: str, request: object, **options: object) -> Any:
        try:
            return await getattr(self._stubs[at], method)(request, metadata=self._metadata, **options)
        except grpc.aio.AioRpcError as error:
            raise self._failure(at, error) from error

    def _failure(self, at: int, error: grpc.aio.AioRpcError) -> ShardError:
        if error.code() in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INVALID_ARGUMENT):
            return ShardError(error.details())  # the flags are at fault, and every shard says the same
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return ShardError(f"{self._names[at]} does not answer")
        return ShardError(f"{self._names[at]} failed: {error.details()}")


def _first_difference(reply: pb.InfoReply, speaker: pb.InfoReply) -> str | None:
    may_differ = {"rank", "kernels"}
    if reply.rank < speaker.rank:  # only the last stage has the draft model
        may_differ |= {"drafter", "draft_depth"}
    alike = sorted(set(pb.InfoReply.DESCRIPTOR.fields_by_name) - may_differ)
    return next((name for name in alike if getattr(reply, name) != getattr(speaker, name)), None)


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    """For calls from outside the session's own task. A restart closes the channels, before them or during them."""
    try:
        yield
    except (grpc.aio.UsageError, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ShardError("the shards are restarting") from error


async def _in_threads(parts: Iterator[pb.AdapterPart]) -> AsyncIterator[pb.AdapterPart]:
    while (part := await asyncio.to_thread(next, parts, None)) is not None:
        yield part


async def _all(*calls: Any) -> list[Any]:
    """Unlike `gather` alone, it leaves none running when one fails."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
