"""The OpenAPI document, against the server: its examples succeed, and real replies fit its schemas."""

import json

import jsonschema
import pytest

from plait_router.text.chat_template import ChatTemplate
from plait_router.text.tokenizer import Tokenizer
from router.api.fake_engine import HELLO, serve
from router.api.test_tools import ROOMY, TWO_CITIES
from router.chat.models import TEMPLATES, TOOLS, tokenizer_of, written
from router.text.toy_tokenizers import EOS

KEY = {"Authorization": "Bearer secret"}
WEATHER = TOOLS[0]["function"]
SCORED = {"return_token_ids": True, "return_token_sources": True, "stream_options": {"include_usage": True}}
TURNS = [
    {"role": "user", "content": "Hello"},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    {"role": "assistant", "content": "It rains"},
    {"role": "user", "content": "And now?"},
]
# Bodies whose replies have the optional fields.
RICH_BODIES = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": TOOLS,
        "reasoning_effort": "high",
        "logprobs": True,
        "top_logprobs": 2,
        **SCORED,
    },
    "/v1/completions": {"prompt": "Hello you", "echo": True, "logprobs": 2, "n": 2, **SCORED},
    "/v1/responses": {"input": TURNS, "tools": [{"type": "function", **WEATHER}], "reasoning": {"effort": "high"}},
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 2000,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}],
    },
    "/": {"inputs": "Hello you", "parameters": {"details": True, "top_n_tokens": 2}},
}


@pytest.fixture(scope="module")
def running_server():
    template = ChatTemplate("{{ messages | tojson }}" + TEMPLATES["granite-4.2"], {})  # so that it drops no call
    with serve(Tokenizer(tokenizer_of("granite-4.2")._backend, EOS, template), ROOMY, api_key="secret") as server:
        server.document = server.http.get("/openapi.json").json()
        server.components = closed(server.document["components"])
        yield server


def closed(schema):
    """So that a field which the document lacks is an error."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | strict


def operations_of(server):
    paths = server.document["paths"]
    return [(method, path, operation) for path in paths for method, operation in paths[path].items()]


def send(server, method, path, body=None, **parameters):
    """Checks that the reply is a success and fits the document. Gives its JSON, or that of each event."""
    reply = server.http.request(method, path.format(**parameters), json=body, headers=KEY)
    assert reply.status_code == 200, (path, body, reply.text)
    documented = server.document["paths"][path][method]["responses"]["200"].get("content", {})
    if not reply.content:
        assert not documented, path
        return []
    media_type = reply.headers["content-type"].partition(";")[0]
    if media_type == "text/event-stream":
        lines = [line for line in reply.text.splitlines() if line.startswith("data: ") and line != "data: [DONE]"]
        values = [json.loads(line.removeprefix("data: ")) for line in lines]
    else:
        values = [reply.json() if media_type == "application/json" else reply.text]
    schema = documented[media_type]["schema"]
    assert schema and values, path
    validator = jsonschema.Draft202012Validator(schema | {"components": server.components})
    for value in values:
        validator.validate(value)
    return values


def test_every_post_has_examples_that_succeed(server):
    for method, path, operation in operations_of(server):
        if method == "post":
            request = operation["requestBody"]["content"]["application/json"]
            validator = jsonschema.Draft202012Validator(request["schema"] | {"components": server.components})
            assert request["examples"], path
            for example in request["examples"].values():
                validator.validate(example["value"])
                send(server, method, path, example["value"])


def test_every_other_route_answers_as_it_is_described(server):
    for method, path, operation in operations_of(server):
        if method != "post":
            [response] = send(server, "post", "/v1/responses", {"input": TURNS})
            examples = {
                each["name"]: example["value"]
                for each in operation.get("parameters", [])
                for example in each.get("examples", {}).values()
            }
            send(server, method, path, response_id=response["id"], **examples)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", RICH_BODIES)
def test_replies_with_thoughts_calls_and_scores_fit_their_schemas(server, path, stream):
    server.engine.say("Hm</think>Let me see." + written("granite-4.2", TWO_CITIES) + "</s>")
    server.engine.tokens_per_step = 8
    body = RICH_BODIES[path] | {"stream": stream}
    if not stream:
        parameters = {"decoder_input_details": True, "top_n_tokens": 1, "best_of": 2, "do_sample": True}
        body |= {"parameters": parameters} if path == "/" else {"prompt_logprobs": 1} if "completions" in path else {}
    text = json.dumps(send(server, "post", path, body))
    if "tools" in body:
        assert '"name": "weather"' in text
        assert any(f'"{key}": "Hm"' in text for key in ("reasoning", "thinking", "text", "delta"))


def test_the_document_asks_for_the_key_exactly_where_the_server_does(server):
    assert server.document["components"]["securitySchemes"]["ApiKey"]["scheme"] == "bearer"
    for method, path, operation in operations_of(server):
        is_guarded = server.http.request(method, path).status_code == 401
        assert operation.get("security") == ([{"ApiKey": []}] if is_guarded else None), (method, path)


def test_the_docs_can_be_turned_off():
    with serve(None, docs=False) as server:
        paths = "/docs", "/openapi.json", "/api-doc/openapi.json"
        assert [server.http.get(path).status_code for path in paths] == [404] * 3
