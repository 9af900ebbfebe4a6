"""Who gets the playground, and who gets the health check."""

import pytest

from plait_router.api.web import playground
from router.api.fake_engine import serve
from router.chat.models import tokenizer_of

HTML = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
BROWSERS = [HTML | {"Upgrade-Insecure-Requests": "1"}, HTML | {"Sec-Fetch-Dest": "document"}]
JAVA = {"Accept": "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"}


@pytest.fixture(scope="module")
def server():
    with serve(tokenizer_of("granite-4")) as server:
        yield server


@pytest.mark.parametrize("headers", BROWSERS)
def test_a_browser_is_sent_from_the_root_to_the_page_but_its_post_is_tgis(server, headers):
    for path in "/", "/playground/":
        assert server.http.get(path, headers=headers, follow_redirects=True).url.path == "/playground"
    assert server.http.get("/health", headers=headers).content == b""
    assert "generated_text" in server.http.post("/", json={"inputs": "Hello"}, headers=headers).json()[0]


@pytest.mark.parametrize("headers", [{}, JAVA, HTML, {"Sec-Fetch-Dest": "empty"}])
def test_a_probe_of_the_root_gets_the_health_check(server, headers):
    for is_healthy, status in (False, 503), (True, 200):
        server.engine.is_healthy = is_healthy
        reply = server.http.get("/", headers=headers)
        assert (reply.status_code, reply.content) == (status, server.http.get("/health").content)
        assert server.http.head("/", headers=headers).status_code == status


def test_only_the_pages_own_files_are_served_and_never_from_a_stale_cache(server):
    script = server.http.get("/playground/main.js")
    assert script.headers["cache-control"] == "no-cache"
    assert server.http.get("/playground/main.js", headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    for path in "absent.js", "%2e%2e/playground.py", playground.__file__, "vendor", "%00":
        assert server.http.get(f"/playground/{path}").status_code == 404
