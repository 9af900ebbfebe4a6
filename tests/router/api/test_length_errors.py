"""A length error names the flags that bind."""

import pytest

from plait_router.generation import Limits
from router.api.fake_engine import serve
from router.chat.models import tokenizer_of
from small_models.server import serve_in_process

INPUT = " or raise --max-input-tokens"
TOTAL = " or raise --max-total-tokens"
CACHE = " or raise --max-batch-total-tokens"


@pytest.mark.parametrize(
    ("settings", "advice_by_length", "advice_for_max_tokens"),
    [
        (dict(max_total_tokens=256), {256: TOTAL}, TOTAL),
        (dict(max_total_tokens=256, max_input_tokens=100), {101: INPUT, 256: f"{INPUT} and --max-total-tokens"}, TOTAL),
        (dict(max_batch_total_tokens=256), {256: CACHE}, CACHE),
        ({}, {512: ""}, ""),  # the model's own context
    ],
)
def test_a_length_error_names_the_flags_that_bind(folders, settings, advice_by_length, advice_for_max_tokens):
    with serve_in_process(folders.target("hybrid"), threads=1, max_batch_size=2, speculate=0, **settings) as server:

        def error(**body):
            return server.http.post("/v1/completions", json=body).json()["error"]["message"]

        for length, advice in advice_by_length.items():
            assert error(prompt=[5] * length).endswith(f"; shorten it{advice}")
            assert error(prompt=[5], truncate_prompt_tokens=length).endswith(f"; ask for fewer{advice}")
        room = max(advice_by_length) - 1
        assert error(prompt=[5], max_tokens=600).endswith(f"; ask for at most {room}{advice_for_max_tokens}")


@pytest.mark.parametrize("length", [300, 100_000])  # the tokenizer gives up on the longer one
def test_every_api_names_the_total_when_it_binds(length):
    text = "x" * length
    chat = {"model": "tgi", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    bodies = {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"model": "tgi", "input": text},
        "/generate": {"inputs": text},
    }
    with serve(tokenizer_of("granite-4"), Limits(400, 255, 256)) as server:
        for path, body in bodies.items():
            assert f'shorten it{TOTAL}"' in server.http.post(path, json=body).text, path
