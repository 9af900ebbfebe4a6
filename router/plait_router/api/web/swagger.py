"""The page at /docs.

Its script comes from a CDN, and could read the key and the conversations that the playground keeps in the browser.
So the page names one version by its hash, where FastAPI's own would run whatever the CDN sends.
"""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html
from starlette.responses import HTMLResponse, Response


def add_routes(app: FastAPI) -> None:
    html = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")

    async def read_docs(http: Request) -> Response:
        return HTMLResponse(html)

    async def read_oauth2_redirect(http: Request) -> Response:
        return get_swagger_ui_oauth2_redirect_html()

    app.add_route("/docs", read_docs, include_in_schema=False)
    app.add_route("/docs/oauth2-redirect", read_oauth2_redirect, include_in_schema=False)
