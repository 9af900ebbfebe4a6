"""The executors whose one shard is a runner in this process."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn, TypeVar

import torch

from plait_kernels.interface import KernelsUnavailable
from plait_models.errors import LoadError
from plait_proto import shard_pb2 as pb
from plait_router.loop.executor import AdapterParts, ShardError
from plait_server.adapters import forget_adapter, stage_adapter
from plait_server.settings import ShardSettings
from plait_server.startup import loading
from plait_server.startup.capacity import CapacityError
from plait_server.startup.warmup import warm_up
from plait_server.step.graphs import Capture
from plait_server.step.runner import Models, Runner

T = TypeVar("T")


class InlineExecutor:
    """Runs models that are already loaded, on the caller's thread. No call suspends, and errors keep their types."""

    runner: Runner  # from the warm-up on

    def __init__(self, models: Models, info: pb.InfoReply, capture: Capture | None = None) -> None:
        self._models = models
        self._info = info
        self._capture = capture
        self._launched: deque[Callable[[], pb.StepReply]] = deque()

    async def info(self) -> pb.InfoReply:
        return self._info

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        self.runner, size = warm_up(self._models, request, self._capture)
        return self._models.describe(size, request.prefix_cache)

    async def send(self, request: pb.StepRequest) -> None:
        self._launched.append(self.runner.launch(request))

    async def receive(self, number: int) -> pb.StepReply:
        return self._launched.popleft()()

    async def load_adapter(self, parts: AdapterParts) -> str:
        return stage_adapter(self._models.target.adapter_room, parts()).refusal

    async def unload_adapter(self, number: int) -> None:
        forget_adapter(self._models.target.adapter_room, number)

    async def healthy(self) -> bool:
        return True

    async def watch(self, health_seconds: float, step_seconds: float) -> NoReturn:
        await _forever()

    async def close(self) -> None:
        self._launched.clear()


class ThreadExecutor:
    """Loads a model and runs it on a thread of its own, so that the event loop stays free."""

    _models: Models
    _runner: Runner

    def __init__(self, settings: ShardSettings) -> None:
        self._model_thread = ThreadPoolExecutor(1, "model")  # the current GPU and cuBLAS's workspace belong to a thread
        self._reply_thread = ThreadPoolExecutor(1, "replies")  # it waits for the device while the next step launches
        self._launched: deque[Future[Callable[[], pb.StepReply]]] = deque()
        self._loading = self._model_thread.submit(_load, settings)

    async def info(self) -> pb.InfoReply:
        self._models, info = await _result(self._loading)
        return info

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupReply:
        self._runner, size = await _result(self._model_thread.submit(warm_up, self._models, request))
        return self._models.describe(size, request.prefix_cache)

    async def send(self, request: pb.StepRequest) -> None:
        self._launched.append(self._model_thread.submit(self._runner.launch, request))

    async def receive(self, number: int) -> pb.StepReply:
        launched = self._launched.popleft()
        return await _result(self._reply_thread.submit(lambda: launched.result()()))

    async def load_adapter(self, parts: AdapterParts) -> str:
        reply = await asyncio.to_thread(stage_adapter, self._models.target.adapter_room, parts())
        return reply.refusal

    async def unload_adapter(self, number: int) -> None:
        forget_adapter(self._models.target.adapter_room, number)

    async def healthy(self) -> bool:
        return True

    async def watch(self, health_seconds: float, step_seconds: float) -> NoReturn:
        """A thread cannot be killed, so a step has no deadline."""
        await _forever()

    async def close(self) -> None:
        for thread in self._model_thread, self._reply_thread:
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)


def _load(settings: ShardSettings) -> tuple[Models, pb.InfoReply]:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    return loading.load(settings, rank=0)


async def _result(work: Future[T]) -> T:
    try:
        return await asyncio.wrap_future(work)
    except (LoadError, KernelsUnavailable, CapacityError) as error:
        raise ShardError(str(error)) from error
    except Exception as error:
        raise ShardError(f"shard 0 failed: {error!r}") from error


async def _forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()
