"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from msgspec.json import encode
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gaudi_serve.cluster.api import openapi, tokens
from gaudi_serve.cluster.api.body import parse_object, read_body
from gaudi_serve.cluster.api.endpoints import ENDPOINTS, make_reply
from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.cluster.api.exchange import HUNG_UP, Exchange, log
from gaudi_serve.cluster.api.keys import Keys
from gaudi_serve.cluster.api.pacer import Pacer
from gaudi_serve.cluster.api.reply import Json, Service
from gaudi_serve.cluster.page import add_page
from gaudi_serve.config import ServerSettings
from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.engine import Engine
from gaudi_serve.frontend.frontend import Frontend

if TYPE_CHECKING:
    from gaudi_serve.models.checkpoint import Checkpoint


# A small request is prepared sooner than a thread could be woken. The rest would stall streams.
_MAX_INLINE_BYTES = 8192
_GRAMMAR_FIELDS = frozenset(
    {"response_format", "structured_outputs", "tools", "text"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar"}
)


def build_api(
    engine: Engine, settings: ServerSettings, checkpoint: "Checkpoint", api_keys: Sequence[str] = ()
) -> FastAPI:
    """A route that is added to the result needs no API key."""
    service = Service(Frontend(checkpoint, settings), settings.model_name)
    routes = _Routes(engine, service, Keys(api_keys), settings)
    app = FastAPIOffline(title="gaudi-serve", version=version("gaudi-serve"), redoc_url=None)
    bodies: dict[str, type[BaseModel]] = {}

    for path, kind in ENDPOINTS.items():
        app.post(path, name=path, description=kind.__doc__)(routes.generator(path))
        bodies[path] = kind.body_type
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    bodies |= {"/tokenize": tokens.TokenizeBody, "/detokenize": tokens.DetokenizeBody}
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.get_model)
    app.get("/status")(routes.status)
    app.get("/trace")(routes.trace)
    app.get("/health")(routes.health)
    app.get("/live")(routes.live)
    app.get("/metrics")(routes.metrics)
    add_page(app)

    openapi.describe(app, bodies, open_paths={"/health", "/live", "/metrics"})
    expected = ApiError, InvalidRequestError, HTTPException, ConnectionError, ClientDisconnect
    for fault in *expected, Exception:  # only the last is raised again, for the server to log
        app.add_exception_handler(fault, _refuse)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    return app


class _Routes:
    def __init__(
        self, engine: Engine, service: Service, keys: Keys, settings: ServerSettings
    ) -> None:
        self._engine = engine
        self._service = service
        self._keys = keys
        self._max_body_bytes = settings.max_body_bytes
        self._pacer = Pacer(settings)
        self._text_threads = ThreadPoolExecutor(4, "text")
        self._grammar_threads = ThreadPoolExecutor(32, "grammar")  # which mostly wait for a trial
        self._started = int(time.time())

    def generator(self, path: str) -> Callable[[Request], Any]:
        async def generate(request: Request) -> Response:
            account = self._admit(request)
            reply = await self._handle(request, partial(make_reply, path, account=account))
            return Exchange(reply, self._engine, self._pacer)

        return generate

    async def tokenize(self, request: Request) -> Response:
        """The tokens of a text, or of a chat as the model would see it."""
        self._admit(request)
        return _json(await self._handle(request, tokens.tokenize))

    async def detokenize(self, request: Request) -> Response:
        """The text of some tokens, special ones included."""
        self._admit(request)
        return _json(await self._handle(request, tokens.detokenize))

    async def list_models(self, request: Request) -> Response:
        """The served model and its adapters."""
        self._admit(request)
        return _json({"object": "list", "data": list(map(self._card, self._service.names))})

    async def get_model(self, request: Request, name: str) -> Response:
        self._admit(request)
        self._service.find_adapter(name)
        return _json(self._card(name or self._service.model_name))

    async def status(self, request: Request) -> Response:
        """The scheduler, its queue and its workers."""
        self._admit(request)
        return _json(await self._engine.status())

    async def trace(self, request: Request) -> Response:
        """The lengths of recent requests, as CSV for `gaudi-serve buckets` and `bench`."""
        self._admit(request)
        return Response(await self._engine.trace(), media_type="text/csv")

    async def health(self) -> Response:
        """Readiness: 200 while a request would be served."""
        if not self._engine.is_ready:
            return _json(ApiError(503, "no worker is ready", code="unavailable").as_json(), 503)
        return Response()

    async def live(self) -> Response:
        """Liveness: 200 while this process answers, during warm-up too."""
        return Response()

    async def metrics(self) -> Response:
        """The whole cluster's series, for Prometheus."""
        return Response(await self._engine.metrics(), media_type="text/plain; version=0.0.4")

    def _admit(self, request: Request) -> str:
        return self._keys.account_of(request.headers.get("authorization", ""))

    async def _handle[Result](
        self, request: Request, handler: Callable[[Service, Json], Result]
    ) -> Result:
        body = await read_body(request, self._max_body_bytes)
        values = parse_object(body)
        has_grammar = any(map(values.get, _GRAMMAR_FIELDS))
        if len(body) <= _MAX_INLINE_BYTES and not has_grammar:
            return handler(self._service, values)
        threads = self._grammar_threads if has_grammar else self._text_threads
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(threads, handler, self._service, values)

    def _card(self, name: str) -> Json:
        base = self._service.model_name
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "gaudi-serve",
            "parent": None if name == base else base,
            "max_model_len": self._service.frontend.checkpoint.max_model_len,
        }


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, media_type="application/json")


async def _refuse(_: Request, fault: Exception) -> Response:
    match fault:
        case ApiError():
            error = fault
        case InvalidRequestError():
            error = ApiError.of_invalid(fault)
        case HTTPException():
            error = ApiError(fault.status_code, fault.detail, headers=dict(fault.headers or {}))
        case ClientDisconnect():
            error = ApiError(HUNG_UP, "the body was cut short")
        case ConnectionError():
            error = ApiError(503, "the scheduler cannot be reached", code="unavailable")
        case _:
            error = ApiError(500, "the server met a bug, which its log describes")
    # The message is not logged, since it may quote the request.
    request_id = f"refused-{secrets.token_hex(8)}"
    log.info("%s status=%d", request_id, error.status, extra={"request_id": request_id})
    return _json(error.as_json(), error.status, error.headers | {"x-request-id": request_id})
