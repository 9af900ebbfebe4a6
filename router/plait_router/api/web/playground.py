"""The page at /playground, its files, and the way there from /."""

import functools
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles

_FOLDER = Path(__file__).parent
# The page may run its own scripts and styles, and talk to this server. Only the sanitizer may turn text into HTML.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a browser would look up the hosts of an answer's links
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would leave old modules beside new ones
}


def add_routes(app: FastAPI) -> None:
    """Every address is relative, so the page works behind a proxy that adds a path prefix."""

    @app.get("/playground", include_in_schema=False)
    async def read_playground() -> Response:
        return page()

    @app.get("/playground/", include_in_schema=False)
    async def drop_the_slash() -> Response:
        return RedirectResponse("../playground")

    files = StaticFiles(directory=_FOLDER / "static")

    @app.get("/playground/{path:path}", include_in_schema=False)
    async def read_file(path: str, http: Request) -> Response:
        response = await files.get_response(path, http.scope)
        response.headers.update(_HEADERS)
        return response


def page() -> HTMLResponse:
    return HTMLResponse(_html(), headers=_HEADERS)


def is_navigation(headers: Headers) -> bool:
    """Whether a browser is opening the address. `Accept` cannot tell, since Java's probes ask for HTML too."""
    over_https = headers.get("sec-fetch-dest") == "document"
    over_http = headers.get("upgrade-insecure-requests") == "1"
    return "text/html" in headers.get("accept", "") and (over_https or over_http)


def redirect_from_root() -> Response:
    return RedirectResponse("playground", headers={"Cache-Control": "no-store"})


@functools.cache
def _html() -> str:
    return (_FOLDER / "playground.html").read_text(encoding="utf-8")
