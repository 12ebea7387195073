"""Reads a request's body, within its limits."""

import codecs
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.errors import InvalidRequestError


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"the body is larger than {max_bytes} bytes"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise ApiError(413, too_large)
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > max_bytes:
            raise ApiError(413, too_large)
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """The parser refuses invalid UTF-8, half a surrogate pair, and more than 200 levels."""
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value
