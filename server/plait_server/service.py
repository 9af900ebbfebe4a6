"""The gRPC service of one shard."""

import hmac
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc

from plait_kernels.interface import KernelsUnavailable
from plait_models.errors import LoadError
from plait_proto import shard_pb2 as pb
from plait_proto import shard_pb2_grpc
from plait_server.adapters import forget_adapter, stage_adapter
from plait_server.settings import Node
from plait_server.startup.capacity import CapacityError
from plait_server.startup.warmup import warm_up
from plait_server.step.runner import Models, Runner
from plait_server.step.sequences import ProtocolError


class ShardService(shard_pb2_grpc.ShardServicer):
    """All device work runs on `model_thread`: the current GPU and cuBLAS's workspace belong to a thread."""

    def __init__(
        self,
        models: Models,
        info: pb.InfoReply,
        model_thread: Executor,
        join: Callable[[str], None],
        retire: Callable[[], None],
    ) -> None:
        """`join` meets the other ranks of a session. `retire` ends the process, so that a fresh one can start."""
        self._models = models
        self._info = info
        self._model_thread = model_thread
        self._join = join
        self._retire = retire
        self._used = threading.Lock()  # taken for good by the one session
        self._runner: Runner | None = None

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoReply:
        if self._used.locked():
            self._retire()
        return self._info

    def Health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthReply:
        if not self._used.locked():  # its router has not noticed that the last process ended
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it has restarted")
        return pb.HealthReply()

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupReply:
        if not self._used.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "another router has taken it")
        try:
            self._model_thread.submit(self._join, request.session).result()
            self._runner, size = self._model_thread.submit(warm_up, self._models, request).result()
        except CapacityError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except (ProtocolError, KernelsUnavailable) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Exception as error:
            context.abort(grpc.StatusCode.INTERNAL, _one_line(error))
        return self._models.describe(size, request.prefix_cache)

    def Step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepReply]:
        if self._runner is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Warmup must come before Step")
        sends_results = self._models.target.ranks.rank == 0  # earlier stages have no results anyway
        launched: SimpleQueue[Callable[[], pb.StepReply] | None] = SimpleQueue()
        launching = self._model_thread.submit(_launch_all, self._runner, requests, launched)
        try:
            while collect := launched.get():
                reply = collect()
                yield reply if sends_results else pb.StepReply(number=reply.number)
            launching.result()
        except Exception as error:  # most often another rank has died, so the router says which came first
            context.abort(grpc.StatusCode.INTERNAL, _one_line(error))

    def LoadAdapter(self, parts: Iterator[pb.AdapterPart], context: grpc.ServicerContext) -> pb.LoadAdapterReply:
        return stage_adapter(self._models.target.adapter_room, parts)

    def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: grpc.ServicerContext) -> pb.UnloadAdapterReply:
        forget_adapter(self._models.target.adapter_room, request.number)
        return pb.UnloadAdapterReply()


def _launch_all(
    runner: Runner, requests: Iterator[pb.StepRequest], launched: SimpleQueue[Callable[[], pb.StepReply] | None]
) -> None:
    """Each step as soon as it arrives, so that the device has it before the last one ends."""
    try:
        for request in requests:
            launched.put(runner.launch(request))
    finally:
        launched.put(None)


def _one_line(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, line {frame.lineno}: {' '.join(str(error).split())[:300]}"


class _RequireSecret(grpc.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        sent = dict(handler_call_details.invocation_metadata).get("secret-bin", b"")
        if hmac.compare_digest(sent, self._secret):
            return continuation(handler_call_details)
        # As a stream, so that no message is read.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "--shard-secret is wrong")
        )


def start_server(service: ShardService, place: str | Node) -> grpc.Server:
    """On a Unix socket, which its folder guards, or on TCP."""
    guards: list[grpc.ServerInterceptor] = [_RequireSecret(place.secret)] if isinstance(place, Node) else []
    options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(8), interceptors=guards, options=options)
    shard_pb2_grpc.add_ShardServicer_to_server(service, server)
    address = place.address if isinstance(place, Node) else place
    try:
        if isinstance(place, Node) and place.tls:
            server.add_secure_port(address, grpc.ssl_server_credentials([place.tls]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise LoadError(f"cannot listen on {address}; choose another --port or --hostname") from error
    server.start()
    return server
