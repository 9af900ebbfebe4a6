"""The `vllm:` metrics and the log's names, on a scripted engine."""

import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from plait_engine.logs import _PlainLines
from plait_router.api.app import create_app
from plait_router.generation import Token, Update, Usage
from plait_router.metrics import Metrics
from plait_router.scheduler.stats import Load, SchedulerStats
from plait_router.sequence_stats import RequestObserver, SequenceStats
from plait_router.validation.settings import ApiSettings
from router.api.fake_engine import FakeEngine, app_for

# From vLLM's examples/observability, its benchmarks/serve.py, and the Inference Extension's model server protocol.
READ_BY_OTHERS = {
    "gauge": """num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc
        cache_config_info lora_requests_info""",
    "counter": """prompt_tokens generation_tokens request_success prefix_cache_queries prefix_cache_hits
        num_preemptions spec_decode_num_drafts spec_decode_num_draft_tokens spec_decode_num_verified_tokens
        spec_decode_num_accepted_tokens spec_decode_num_accepted_tokens_per_pos""",
    "histogram": """e2e_request_latency_seconds time_to_first_token_seconds inter_token_latency_seconds
        time_per_output_token_seconds request_time_per_output_token_seconds request_queue_time_seconds
        request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds
        request_prompt_tokens request_generation_tokens request_max_num_generation_tokens""",
}
ODD_NAME = 'my "model"\\\n'


@pytest.fixture(scope="module")
def http():
    app = app_for(FakeEngine(tokenizer=None), served_names=(ODD_NAME, "alias"), adapters=("sql", "chat"))
    with TestClient(app) as http:
        yield http


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "plait_router")
    return lambda: [record for record in caplog.records if record.name.startswith("plait_router")]


def families_of(http):
    return list(text_string_to_metric_families(http.get("/metrics").text))


def test_every_series_that_others_read_has_its_type_and_the_model_and_no_other_series_has_it(http):
    families = families_of(http)
    types = {each.name: each.type for each in families if each.name.startswith("vllm:")}
    assert types == {f"vllm:{name}": kind for kind, names in READ_BY_OTHERS.items() for name in names.split()}
    for sample in (sample for family in families for sample in family.samples):
        assert sample.labels.get("model_name") == (ODD_NAME if sample.name.startswith("vllm:") else None)


def test_a_gateway_finds_the_load_and_the_caches_size_also_while_the_shards_restart():
    load = Load(waiting=3, running=5, tokens=64, max_tokens=256, cached_tokens=32)
    metrics = Metrics(lambda: load, SchedulerStats())
    http = TestClient(create_app(FakeEngine(tokenizer=None), None, ApiSettings("model"), metrics))

    def seen():
        first = {each.name.removeprefix("vllm:"): each.samples[0] for each in families_of(http) if each.samples}
        names = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"
        return [first[name].value for name in names], first["cache_config_info"].labels["num_gpu_blocks"]

    assert seen() == ([3, 5, 0.25], "16")
    load = Load(waiting=8)
    assert seen() == ([8, 0, 0], "16")


def test_sglang_router_finds_the_models_name(http):
    assert http.get("/server_info").json() == {"served_model_name": ODD_NAME}


def test_a_gateway_finds_the_loaded_adapters(http):
    (info,) = next(each.samples for each in families_of(http) if each.name == "vllm:lora_requests_info")
    labels = info.labels
    assert (labels["running_lora_adapters"], labels["waiting_lora_adapters"], labels["max_lora"]) == (
        "sql,chat",
        "",
        "2",
    )


def test_counters_and_the_log_name_the_adapter_but_never_a_name_of_the_clients(http, logged):
    http.post("/v1/completions", json={"prompt": [1, 2], "model": "alias", "max_tokens": 2})
    http.post("/v1/completions", json={"prompt": [1, 2, 3], "model": "chat", "n": 2})
    http.post("/v1/completions", json={"prompt": [1], "model": "confidential"})
    samples = [sample for family in families_of(http) for sample in family.samples]

    def by_adapter(name, **labels):
        chosen = (each for each in samples if each.name == f"vllm:{name}" and labels.items() <= each.labels.items())
        return {each.labels.get("lora_name"): each.value for each in chosen}

    assert by_adapter("prompt_tokens_total") == {None: 2, "sql": 0, "chat": 6}
    assert by_adapter("generation_tokens_total") == {None: 2, "sql": 0, "chat": 6}
    assert by_adapter("request_success_total", finished_reason="length") == {None: 1, "sql": 0, "chat": 0}
    assert by_adapter("request_success_total", finished_reason="stop") == {None: 0, "sql": 0, "chat": 2}
    buckets = [by_adapter("request_generation_tokens_bucket", le=le)[None] for le in ("1.0", "2.0", "5.0", "+Inf")]
    assert buckets == [0, 1, 3, 3]

    names = [(record.fields["model"], record.fields.get("adapter")) for record in logged()]
    assert names == [(ODD_NAME, None), (ODD_NAME, "chat"), (ODD_NAME, None)]
    line = _PlainLines().format(logged()[1])
    assert r' model="my \"model\"\\\n" adapter=chat ' in line
    assert "confidential" not in str(samples) + str([record.fields for record in logged()])


def test_a_sequences_time_is_divided_as_vllm_divides_it():
    def update(tokens, so_far, reason=None, index=0):
        return Update((Token(0, "", 0, None),) * tokens, reason, Usage(9, so_far, 0, 0), index, queue_seconds=2)

    stats = SequenceStats()
    observer = RequestObserver(stats, "", sequences=2, submitted=1)
    observer.observe(update(1, 1), now=7)
    observer.observe(update(3, 4), now=12)
    assert (stats.traffic[""].generated_tokens, stats.end_to_end.total) == (4, 0)  # tokens count as they come
    observer.observe(update(1, 5, "eos"), now=15)
    parts = stats.queue, stats.prefill, stats.decode, stats.inference, stats.first_token, stats.end_to_end
    assert [each.total for each in parts] == [2, 4, 8, 12, 7, 15]
    assert (stats.per_token.total, stats.between_updates.total, sum(stats.between_updates.counts)) == (2, 8, 2)

    observer.observe(update(1, 1, "length", index=1), now=16)
    assert (stats.per_token.total, stats.longest_answer.total, sum(stats.longest_answer.counts)) == (2, 5, 1)


@pytest.mark.parametrize(
    ("method", "sent", "path"),
    [
        ("POST", "/chat/completions?key=secret", "/chat/completions"),
        ("GET", "/a%0Ab%20status=200%1B[2J%22", "/a%0Ab%20status%3D200%1B%5B2J%22"),
        ("GET", "/v1/models/%E6%9D%B1", "/v1/models/%E6%9D%B1"),
        ("GET", "/responses/resp_0123abc/input_items", "/responses/resp_.../input_items"),
        ("GET", "/" + "x" * 5000, "/" + "x" * 99 + "..."),
    ],
    ids=["query", "control characters", "known route", "stored response", "long"],
)
def test_a_404_logs_its_path_escaped_and_cut_short(http, logged, method, sent, path):
    http.get("/health")
    http.request(method, sent)
    assert [(record.fields["status"], record.fields["path"]) for record in logged()] == [(404, path)]
