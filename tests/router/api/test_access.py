import socket

import openai
import pytest

from router.api.fake_engine import serve, wait_until
from router.api.test_delivery import raw_request

KEY = "Secret"


@pytest.fixture(scope="module")
def running_server():
    with serve(None, api_key=KEY, cors_origins=("http://app.test",)) as server:
        yield server


def test_posts_need_the_very_key_and_gets_do_not(server):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        server.openai.with_options(api_key=KEY.lower()).completions.create(model="tgi", prompt=[7])
    assert (
        server.http.post("/generate", headers={"Authorization": b"Bearer \xff"}).json()["error_type"] == "unauthorized"
    )
    assert not server.engine.generations
    assert server.openai.with_options(api_key=KEY).completions.create(model="tgi", prompt=[7]).usage.total_tokens == 4
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_is_seen_through_the_keys_check(server, stream):
    server.engine.script = []
    request = raw_request("/v1/completions", prompt=[7], stream=stream)
    with socket.create_connection(server.address) as connection:
        connection.sendall(request.replace(b"Host:", f"Authorization: Bearer {KEY}\r\nHost:".encode()))
        wait_until(lambda: server.engine.generations)
    wait_until(lambda: server.engine.generations[0].cancelled)


@pytest.mark.parametrize(("origin", "status"), [("http://app.test", 200), ("http://other.test", 400)])
def test_a_browser_may_send_its_key_from_an_allowed_origin(server, origin, status):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert server.http.options("/v1/completions", headers={"Origin": origin, **asking}).status_code == status


def test_each_of_several_keys_is_accepted():
    with serve(None, api_key=KEY, extra_api_keys=("next",)) as server:
        replies = [
            server.http.post("/v1/completions", json={"prompt": [7]}, headers={"x-api-key": key})
            for key in (KEY, "next", "other")
        ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
