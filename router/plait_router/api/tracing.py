"""Exports a trace of each request over OTLP. The spans are made from its record at its end, so steps pay nothing."""

import time
from dataclasses import asdict

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from plait_router.api.record import Record

_NAMES = {
    "status": "http.response.status_code",
    "id": "gen_ai.response.id",
    "model": "gen_ai.response.model",
    "adapter": "plait.adapter",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "plait.cached_tokens",
    "accepted_draft_tokens": "plait.accepted_draft_tokens",
}


class Tracing:
    def __init__(self, endpoint: str, service: str) -> None:
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"), timeout=3)
        provider = TracerProvider(resource=Resource.create({"service.name": service}))  # it flushes at exit
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("plait")

    def __call__(self, name: str, record: Record, scope: Scope) -> None:
        ended = record.elapsed()
        now = time.time_ns()

        def at(seconds: float | None) -> int:
            return now if seconds is None else now - int(1e9 * (ended - seconds))

        caller = TraceContextTextMapPropagator().extract(dict(Headers(scope=scope)))
        attributes = {
            _NAMES[key]: value for key, value in asdict(record).items() if key in _NAMES and value is not None
        }
        request = self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=at(0))
        marks = 0, record.submitted, record.started, record.first_token, None
        for phase, start, end in zip(("validate", "queue", "prefill", "decode"), marks, marks[1:], strict=False):
            if start is not None:
                self._tracer.start_span(phase, set_span_in_context(request), start_time=at(start)).end(at(end))
        if record.status >= 500 or (record.status == 200 and record.error not in (None, "disconnected")):
            request.set_status(StatusCode.ERROR)
        request.end(now)
