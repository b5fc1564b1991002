"""Serves the live status page. It holds no data, and asks the same routes as any client."""

from importlib.resources import files

from fastapi import FastAPI, Response

_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}


def add_page(app: FastAPI) -> None:
    def add(path: str, name: str) -> None:
        content = (files(__package__) / "static" / name).read_bytes()

        @app.get(path, include_in_schema=False)
        async def send() -> Response:
            return Response(content, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    for path, name in _FILES.items():
        add(path, name)
