import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from router.api.fake_engine import serve_app
from router.web.chat_page import ChatPage
from router.web.scripted_site import HOST, PREFIX, PacedEngine, Proxy


@pytest.fixture(scope="module")
def browser():
    """A module's, since Playwright's event loop would break the `asyncio.run` of later files."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=20_000)
    flags = [f"--host-resolver-rules=MAP {HOST} 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def running_proxy():
    proxy = Proxy(PacedEngine())
    with serve_app(proxy, proxy.engine) as server:
        proxy.origin = f"http://{HOST}:{server.address[1]}"
        yield proxy


@pytest.fixture
def proxy(running_proxy):
    running_proxy.engine.reset()
    running_proxy.reset()
    return running_proxy


@pytest.fixture
def engine(proxy):
    return proxy.engine


@pytest.fixture
def open_tab(browser, proxy):
    """The tabs of one test share a storage. None may throw, or ask for anything outside the prefix."""
    context = browser.new_context(viewport={"width": 900, "height": 560})
    tabs = []

    def open_tab(url=f"{proxy.origin}{PREFIX}/", before=""):
        tabs.append(tab := ChatPage(context.new_page()))
        tab.home = url.rpartition("/")[0]
        tab.page.add_init_script(before)
        tab.page.goto(url)
        return tab

    yield open_tab
    context.close()
    assert [error for tab in tabs for error in tab.crashes] == []
    assert [url for tab in tabs for url in tab.urls if not url.startswith(f"{tab.home}/")] == []
    assert proxy.strays == []


@pytest.fixture
def chat(open_tab):
    return open_tab()
