"""The router's connection to the shards, as if they were one."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from plait_proto import shard_pb2 as pb
from plait_proto import shard_pb2_grpc

_HEALTH_TIMEOUT_S = 5
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Shards listen only once they have loaded. Notice that soon.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


class ShardError(Exception):
    """A shard refused a call, or is gone."""


class Shards:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [shard_pb2_grpc.ShardStub(channel) for channel in self._channels]
        self._streams: list[Any] = []

    async def info(self) -> pb.InfoReply:
        """Waits until every shard has loaded."""
        reply: pb.InfoReply = await self._call_all("Info", pb.InfoRequest(), wait_for_ready=True)
        return reply

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        reply: pb.WarmupReply = await self._call_all("Warmup", request)
        self._streams = [stub.Step() for stub in self._stubs]
        return reply

    async def healthy(self) -> bool:
        try:
            await self._call_all("Health", pb.HealthRequest(), timeout=_HEALTH_TIMEOUT_S)
        except ShardError:
            return False
        return True

    async def step(self, request: pb.StepRequest) -> pb.StepReply:
        if len(self._streams) == 1:
            return await self._exchange(0, request)
        return (await asyncio.gather(*(self._exchange(rank, request) for rank in range(len(self._streams)))))[0]

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _exchange(self, rank: int, request: pb.StepRequest) -> pb.StepReply:
        stream = self._streams[rank]
        try:
            await stream.write(request)
            reply = await stream.read()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise ShardError(f"shard {rank} failed: {await stream.details()}") from error
        if not isinstance(reply, pb.StepReply) or reply.number != request.number:
            raise ShardError(f"shard {rank} did not answer step {request.number}")
        return reply

    async def _call_all(self, method: str, request: object, **options: object) -> Any:
        """Rank 0's reply, once all have replied."""
        try:
            return (await asyncio.gather(*(getattr(stub, method)(request, **options) for stub in self._stubs)))[0]
        except grpc.aio.AioRpcError as error:
            raise ShardError(error.details()) from error
