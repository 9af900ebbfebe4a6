"""The `vllm:` metrics that vLLM's dashboards, `vllm bench` and the Gateway API Inference Extension read."""

import time
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from plait_router.metrics import Metrics
from plait_router.scheduler.stats import Load, reaching
from plait_router.sequence_stats import Distribution, Traffic
from plait_router.validation.served_model import ServedModel


class VllmCollector(Collector):
    """Reads every figure at the scrape. Labels hold only names that the operator gave."""

    def __init__(self, metrics: Metrics, model: ServedModel) -> None:
        self._metrics = metrics
        self._model = model
        self._labels = {"model_name": model.settings.names[0], "engine": "0"}
        self._last_cache = Load()

    def collect(self) -> Iterator[Metric]:
        load = self._metrics.load()
        yield from self._scheduler(load)
        yield self._cache_config(load)
        yield self._adapters()
        yield from self._traffic()
        yield from self._speculation()
        yield from self._histograms()

    def _scheduler(self, load: Load) -> Iterator[Metric]:
        usage = load.tokens / max(load.max_tokens, 1)
        yield self._gauge("num_requests_running", "Sequences that run", load.running)
        yield self._gauge("num_requests_waiting", "Sequences that wait", load.waiting)
        yield self._gauge("kv_cache_usage_perc", "The share of pages that running sequences hold, from 0 to 1", usage)
        yield self._gauge("gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc", usage)
        yield self._counter("num_preemptions", "Sequences that gave up their pages", self._metrics.stats.preemptions)

    def _cache_config(self, load: Load) -> Metric:
        """While the shards restart there is no cache, and the last one stands in."""
        if load.max_tokens:
            self._last_cache = load
        cache = self._last_cache
        return self._gauge(
            "cache_config_info",
            "The KV cache, in the labels",
            1,
            block_size=str(cache.page_size),
            num_gpu_blocks=str(cache.max_tokens // cache.page_size),
            enable_prefix_caching=str(cache.prefix_cache),
        )

    def _adapters(self) -> Metric:
        """To a gateway, "running" means in memory and ready. Every loaded adapter is, so none waits."""
        adapters = self._model.adapters
        return self._gauge(
            "lora_requests_info",
            "The adapters, in the labels; the value is the time of the scrape",
            time.time(),
            running_lora_adapters=",".join(adapters),
            waiting_lora_adapters="",
            max_lora=str(self._model.settings.adapter_slots or len(adapters)),
        )

    def _traffic(self) -> Iterator[Metric]:
        prompt = CounterMetricFamily("vllm:prompt_tokens", "Tokens of prompts, cached ones included")
        queries = CounterMetricFamily("vllm:prefix_cache_queries", "Tokens of prompts that the cache was asked for")
        hits = CounterMetricFamily("vllm:prefix_cache_hits", "Tokens of prompts that came from the cache")
        generated = CounterMetricFamily("vllm:generation_tokens", "Tokens of answers")
        finished = CounterMetricFamily("vllm:request_success", "Sequences that ran to their end")
        for adapter, traffic in self._served_traffic().items():
            named = {"lora_name": adapter} if adapter else {}
            self._add(prompt, traffic.prompt_tokens, **named)
            self._add(queries, traffic.prompt_tokens, **named)
            self._add(hits, traffic.cached_tokens, **named)
            self._add(generated, traffic.generated_tokens, **named)
            for reason in "stop", "length":
                self._add(finished, traffic.finished[reason], finished_reason=reason, **named)
        yield from (prompt, queries, hits, generated, finished)

    def _served_traffic(self) -> Mapping[str, Traffic]:
        """An unloaded adapter's series end, or a server that is given new names would export ever more."""
        traffic = self._metrics.sequences.traffic
        served = ["", *self._model.adapters]
        for unloaded in traffic.keys() - served:
            del traffic[unloaded]
        return {adapter: traffic[adapter] for adapter in served}

    def _speculation(self) -> Iterator[Metric]:
        stats = self._metrics.stats
        accepted = sum(tokens * drafts for tokens, drafts in stats.accepted.items())
        yield self._counter("spec_decode_num_drafts", "Drafts that were verified", stats.drafted.total())
        yield self._counter("spec_decode_num_draft_tokens", "Their tokens, on every branch", stats.draft_tokens)
        yield self._counter("spec_decode_num_verified_tokens", "The same: none goes unverified", stats.draft_tokens)
        yield self._counter("spec_decode_num_accepted_tokens", "Those that were accepted", accepted)
        by_position = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens_per_pos", "By position, from 0")
        for position in range(max(stats.drafted, default=0)):
            self._add(by_position, reaching(stats.accepted, position + 1), position=str(position))
        yield by_position

    def _histograms(self) -> Iterator[Metric]:
        stats = self._metrics.sequences
        histogram = self._histogram
        yield histogram("time_to_first_token_seconds", "From the arrival to the first token", stats.first_token)
        yield histogram("inter_token_latency_seconds", "Between two updates of a sequence", stats.between_updates)
        yield histogram("time_per_output_token_seconds", "The older name of that", stats.between_updates)
        yield histogram("request_time_per_output_token_seconds", "A sequence's mean after its first", stats.per_token)
        yield histogram("e2e_request_latency_seconds", "From the arrival to the last token", stats.end_to_end)
        yield histogram("request_queue_time_seconds", "Waiting for the first step", stats.queue)
        yield histogram("request_prefill_time_seconds", "From the first step to the first token", stats.prefill)
        yield histogram("request_decode_time_seconds", "From the first token to the last", stats.decode)
        yield histogram("request_inference_time_seconds", "From the first step to the last token", stats.inference)
        yield histogram("request_prompt_tokens", "Tokens in a prompt", stats.prompt_length)
        yield histogram("request_generation_tokens", "Tokens in an answer", stats.answer_length)
        yield histogram("request_max_num_generation_tokens", "Tokens in the longest choice", stats.longest_answer)

    def _gauge(self, name: str, text: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", text)
        family.add_sample(family.name, self._labels | labels, value)
        return family

    def _counter(self, name: str, text: str, value: float) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", text)
        self._add(family, value)
        return family

    def _add(self, counter: CounterMetricFamily, value: float, **labels: str) -> None:
        counter.add_sample(f"{counter.name}_total", self._labels | labels, value)

    def _histogram(self, name: str, text: str, values: Distribution) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}", text, labels=list(self._labels))
        bounds = [*(str(float(bound)) for bound in values.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(values.counts), strict=True))
        family.add_metric(list(self._labels.values()), buckets, values.total)
        return family
