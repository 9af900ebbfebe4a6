"""Prometheus metrics, under the names that TGI's dashboard reads, and Plait's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from plait_proto import shard_pb2 as pb
from plait_router.generation import Request, Update
from plait_router.scheduler.stats import Load, SchedulerStats, reaching
from plait_router.sequence_stats import SequenceStats

_SECONDS = [0.0001 * 2**power for power in range(24)]
_COUNTS = [0, *(2**power for power in range(19))]


def _method(step: pb.StepRequest) -> str:
    return "prefill" if step.rows[-1].HasField("chunk") else "decode"  # chunks come last


class _SchedulerCollector(Collector):
    """Reads the scheduler's figures at each scrape, so that steps pay nothing for them."""

    def __init__(self, load: Callable[[], Load], stats: SchedulerStats) -> None:
        self._load = load
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        stats = self._stats
        yield GaugeMetricFamily("plait_cache_tokens", "KV tokens that only the prefix cache keeps", load.cached_tokens)
        yield GaugeMetricFamily("plait_cache_checkpoints", "Mamba states in the prefix cache", load.checkpoints)
        yield CounterMetricFamily("plait_preemptions", "Sequences that gave up their pages", stats.preemptions)
        yield self._by_position("plait_drafts_verified", "Drafts that reached a position", stats.drafted)
        yield self._by_position("plait_drafts_accepted", "Drafts that were right up to a position", stats.accepted)
        steps = CounterMetricFamily("plait_steps", "Steps; ahead if sent before the last one's reply", labels=["ahead"])
        steps.add_metric(["true"], stats.steps[True])
        steps.add_metric(["false"], stats.steps[False])
        yield steps

    def _by_position(self, name: str, text: str, by_depth: Mapping[int, int]) -> Metric:
        family = CounterMetricFamily(name, text, labels=["position"])
        deepest = max(self._stats.drafted, default=0)
        for position in range(1, deepest + 1):
            family.add_metric([str(position)], reaching(by_depth, position))
        return family


class Metrics:
    """TGI's counters are exported as gauges, since the client library would add `_total` to their names."""

    def __init__(self, load: Callable[[], Load], stats: SchedulerStats) -> None:
        self.load = load
        self.stats = stats
        self.sequences = SequenceStats()
        self._registry = CollectorRegistry()
        self._registry.register(_SchedulerCollector(load, stats))
        ProcessCollector(registry=self._registry)
        gauge = self._gauge
        seconds = self._seconds
        counts = self._counts

        gauge("queue_size", "Sequences that wait").set_function(lambda: load().waiting)
        gauge("batch_current_size", "Sequences that run").set_function(lambda: load().running)
        gauge("batch_current_max_tokens", "KV tokens taken").set_function(lambda: load().tokens)
        gauge("batch_max_total_tokens", "KV tokens in all").set_function(lambda: load().max_tokens)

        self.requests = gauge("request_count", "Requests for a generation")
        self.failures = gauge("request_failure", "Requests that got no whole answer", "err")
        self._successes = gauge("request_success", "Requests that were answered")
        self._duration = seconds("request_duration", "From a request's arrival to its last token")
        self._validation = seconds("request_validation_duration", "Parsing, tokenizing and compiling")
        self._queue = seconds("request_queue_duration", "Waiting for a slot")
        self._inference = seconds("request_inference_duration", "From the first step to the last")
        self._per_token = seconds("request_mean_time_per_token_duration", "Inference time for each token")
        self._input = counts("request_input_length", "Tokens in a prompt")
        self._allowed = counts("request_max_new_tokens", "Tokens that a completion may have")
        self._generated = counts("request_generated_tokens", "Tokens in a completion")
        self._skipped = counts("request_skipped_tokens", "Accepted draft tokens in a completion")

        self._joined = gauge("batch_concat", "Steps in which sequences joined running ones", "reason")
        self._steps = gauge("batch_inference_count", "Steps; prefill if any row is a prompt's", "method")
        self._good_steps = gauge("batch_inference_success", "Steps that were answered", "method")
        self._step = seconds("batch_inference_duration", "A step, with its acceptance", "method")
        self._forward = seconds("batch_forward_duration", "A step on the shards", "method")
        self._decode = seconds("batch_decode_duration", "Accepting and decoding a step's tokens", "method")
        self._rows = counts("batch_next_size", "Rows in a step")
        self._bad_steps = gauge("batch_inference_failure", "Steps in which the shards failed", "method")
        self._concat = seconds("batch_concat_duration", "Planning a step that admits sequences", "method")
        self._filter = seconds("batch_filter_duration", "Planning a step that releases sequences", "method")

        registry = self._registry
        self.first_token = Histogram(
            "plait_time_to_first_token_seconds", "From a request's arrival", registry=registry, buckets=_SECONDS
        )
        self._prompt_tokens = Counter("plait_prompt_tokens", "Each prompt counts once", registry=registry)
        self._cached_tokens = Counter("plait_cached_tokens", "Those that came from the cache", registry=registry)
        self._generated_tokens = Counter("plait_generated_tokens", "Over all completions", registry=registry)
        self._shard_failures = Counter("plait_shard_failures", "Times that the shards failed", registry=registry)

    def count_step(self, step: pb.StepRequest, plan: float, forward: float, decode: float) -> None:
        method = _method(step)
        self._steps.labels(method).inc()
        self._good_steps.labels(method).inc()
        self._step.labels(method).observe(forward + decode)
        self._forward.labels(method).observe(forward)
        self._decode.labels(method).observe(decode)
        self._rows.observe(len(step.rows))
        joins_running_sequences = 0 < len(step.admissions) < len(step.rows)
        if joins_running_sequences:
            self._joined.labels("chunking").inc()
            self._concat.labels("decode").observe(plan)  # the label that TGI's dashboard asks for
        if step.released_slots:
            self._filter.labels(method).observe(plan)

    def count_failure(self, step: pb.StepRequest | None) -> None:
        """Of the shards, in this step or between steps."""
        self._shard_failures.inc()
        if step:
            self._steps.labels(_method(step)).inc()
            self._bad_steps.labels(_method(step)).inc()

    def count_tokens(self, prompt: int, cached: int, generated: int) -> None:
        self._prompt_tokens.inc(prompt)
        self._cached_tokens.inc(cached)
        self._generated_tokens.inc(generated)

    def count_success(
        self, requests: Sequence[Request], ends: Sequence[Update], validation: float, total: float
    ) -> None:
        queue = min(end.queue_seconds for end in ends)
        inference = total - validation - queue
        self._successes.inc()
        self._duration.observe(total)
        self._validation.observe(validation)
        self._queue.observe(queue)
        self._inference.observe(inference)
        longest = max(end.usage.completion_tokens for end in ends)
        self._per_token.observe(inference / max(1, longest))
        for request, end in zip(requests, ends, strict=True):
            self._input.observe(len(request.prompt))
            self._allowed.observe(request.max_tokens)
            self._generated.observe(end.usage.completion_tokens)
            self._skipped.observe(end.usage.accepted_draft_tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"tgi_{name}", text, labels, registry=self._registry)

    def _seconds(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(f"tgi_{name}", f"{text}, in seconds", labels, registry=self._registry, buckets=_SECONDS)

    def _counts(self, name: str, text: str) -> Histogram:
        return Histogram(f"tgi_{name}", text, registry=self._registry, buckets=_COUNTS)
