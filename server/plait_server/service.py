"""The gRPC service of one shard."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import grpc

from plait_proto import shard_pb2 as pb
from plait_proto import shard_pb2_grpc
from plait_server.capacity import CapacityError
from plait_server.runner import Models, Runner
from plait_server.sequences import ProtocolError
from plait_server.warmup import warm_up


class ShardService(shard_pb2_grpc.ShardServicer):
    """All tensor work runs on `model_thread`: the current GPU and cuBLAS's workspace belong to a thread."""

    def __init__(self, models: Models, info: pb.InfoReply, model_thread: Executor) -> None:
        self._models, self._info, self._model_thread = models, info, model_thread
        self._runner: Runner | None = None

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoReply:
        return self._info

    def Health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthReply:
        return pb.HealthReply()

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupReply:
        try:
            self._runner, size = self._model_thread.submit(warm_up, self._models, request).result()
        except CapacityError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except ProtocolError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return self._models.describe(size, request.prefix_cache)

    def Step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepReply]:
        if self._runner is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Warmup must come before Step")
        speaks = self._models.target.ranks.rank == 0
        for request in requests:
            reply = self._model_thread.submit(self._runner.step, request).result()
            yield reply if speaks else pb.StepReply(number=reply.number)


def start_server(service: ShardService, address: str) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
    shard_pb2_grpc.add_ShardServicer_to_server(service, server)
    server.add_insecure_port(address)
    server.start()
    return server
