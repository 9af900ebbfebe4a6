"""The metrics, the log, the traces and the playground of one real server."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from small_models.literate import PASSAGES, save_literate
from small_models.server import serve, wait_for

KEY, TRACE = "a-key-for-no-log", "4bf92f3577b34da6a3ce929d0e0e4736"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def server(folders):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    flags = ["--otlp-endpoint", f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}", "--json-output"]
    flags += ["--model-id", save_literate("hybrid", folders.root), "--speculate-policy", "fixed", "--speculate", 3]
    receiver.start()
    with serve(*flags, env={"API_KEY": KEY, "OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
        server.spans = collector.spans
        yield server
    receiver.stop(None)


def own_labels(sample):
    return [value for name, value in sample.labels.items() if name not in ("model_name", "engine")]


def test_requests_show_in_the_metrics_the_log_and_the_traces_but_their_words_do_not(server):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(each.name, *own_labels(each)): each.value for family in families for each in family.samples}

    def post(path="/v1/completions", key=KEY, **body):
        headers = {"Authorization": f"Bearer {key}", "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
        return server.http.post(path, json=body, headers=headers).json()

    before, logged = samples(), len(server.log.read_text().splitlines())
    prompt = PASSAGES[0] + " confidential"
    first, second = (post(prompt=prompt + more, max_tokens=80, temperature=0, ignore_eos=True) for more in ("", "\n"))
    post(prompt="a", model="confidential"), post(key="confidential"), post("/mistyped?confidential")
    grown = {key: value - before.get(key, 0) for key, value in samples().items()}

    def total(part, name):
        return sum(reply["usage"][part][name] for reply in (first, second))

    assert grown["plait_cached_tokens_total",] == total("prompt_tokens_details", "cached_tokens") > 0
    accepted, verified = (
        [grown[f"plait_drafts_{name}_total", at] for at in "123"] for name in ("accepted", "verified")
    )
    assert sum(accepted) == total("completion_tokens_details", "accepted_prediction_tokens") > 0
    assert sum(verified) - sum(accepted) == total("completion_tokens_details", "rejected_prediction_tokens")
    assert grown["plait_time_to_first_token_seconds_count",] == 2

    rejected = total("completion_tokens_details", "rejected_prediction_tokens")
    assert [grown["vllm:spec_decode_num_accepted_tokens_per_pos_total", at] for at in "012"] == accepted
    assert grown["vllm:spec_decode_num_accepted_tokens_total",] == sum(accepted)
    assert grown["vllm:spec_decode_num_draft_tokens_total",] == sum(accepted) + rejected
    assert grown["vllm:spec_decode_num_drafts_total",] == verified[0]
    assert grown["vllm:prefix_cache_hits_total",] == grown["plait_cached_tokens_total",]
    assert grown["vllm:generation_tokens_total",] == 160
    pages = int(server.metric("tgi_batch_max_total_tokens")) // 16
    assert ("vllm:cache_config_info", "16", "True", str(pages)) in grown

    dashboard = (Path(__file__).parents[1] / "deploy/grafana-dashboard.json").read_text()
    assert set(re.findall(r"(?:tgi|plait)_\w+", dashboard)) <= {name for name, *_ in grown}

    wait_for(lambda: len(server.log.read_text().splitlines()) >= logged + 5, "the log")
    lines = [json.loads(line) for line in server.log.read_text().splitlines()[logged:]]
    assert [line["status"] for line in lines] == [200, 200, 404, 401, 404]
    assert (lines[0]["id"], lines[0]["completion_tokens"], lines[2]["error"]) == (first["id"], 80, "model_not_found")
    assert (lines[0]["model"], lines[4]["path"]) == (first["model"], "/mistyped")
    (request,) = wait_for(lambda: [span for span in server.spans if first["id"] in str(span)], "the trace", 30)
    phases = [span for span in server.spans if span.parent_span_id == request.span_id]
    assert (request.trace_id.hex(), [span.name for span in phases]) == (
        TRACE,
        ["validate", "queue", "prefill", "decode"],
    )
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in phases)
    assert not re.search(f"confidential|{KEY}", server.log.read_text() + str(server.spans))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_playground_colours_the_tokens_that_real_drafts_guessed(server):
    """tests/router/web has the rest of the page, with a scripted engine."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        asked = []
        page.on("request", lambda request: request.method == "POST" and asked.append(request.post_data_json))
        own = {"cache_salt": "page"}  # so that neither this request nor its repeat copies guesses from another
        page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | own))
        page.goto(server.url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("80")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.get_by_label("Message").fill(PASSAGES[1].strip())
        page.keyboard.press("Enter")
        expect(page.locator(".mark")).to_have_text("Cut off at the token limit", timeout=60_000)
        page.get_by_role("button", name="Drafts").click()

        body = asked[-1] | {"stream": False, "cache_salt": "repeat"}
        headers = {"Authorization": f"Bearer {KEY}"}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=60).json()
        drafted = page.locator(".tokens .drafted")
        assert page.locator(".tokens").text_content() == reply["choices"][0]["message"]["content"]
        assert drafted.count() == reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
        assert drafted.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
