"""The status page. Its files hold no data, and so need no key: the browser asks the API."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response

_FILES = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # The browser then loads nothing from elsewhere, and refuses to read any string as markup.
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    """Every address in the files is relative, so the page works under any route prefix."""
    for file in _FILES.iterdir():
        if media_type := _MEDIA_TYPES.get(file.suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            app.add_route(path, _sender(file.read_bytes(), media_type), include_in_schema=False)


def _sender(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send
