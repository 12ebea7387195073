"""`gaudi-serve chat`."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Protocol

import typer

from gaudi_serve.cli.flags import setting_flags
from gaudi_serve.config import EngineSettings
from gaudi_serve.errors import InvalidRequestError, StartupError

_DEFAULT_URL = "http://127.0.0.1:8000"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them
_TIMEOUT_S = 600


class _Partner(Protocol):
    def start(self, system_prompt: str) -> None: ...

    def ask(self, question: str, put: Callable[[str], None]) -> None:
        """A turn that fails or is interrupted is left out of the history."""


@setting_flags(EngineSettings)
def chat(
    model: Annotated[
        str | None,
        typer.Argument(help="The model to load; with --url, the name of one that is served."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help=f"A running server. Default without a model: {_DEFAULT_URL}")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="GAUDI_SERVE_API_KEY", help="The server's API key.")
    ] = None,
    system_prompt: Annotated[str, typer.Option(help="The conversation's system message.")] = "",
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    **settings: Any,
) -> None:
    """Chat in the terminal, with a model or with a running server."""
    sampling = {"max_tokens": max_tokens, "temperature": temperature}
    if model and not url:
        _converse(_Local(model, settings, sampling), system_prompt)
    elif settings:
        raise StartupError(f"setting {min(settings)!r} is for loading a model, not for a server")
    else:
        _converse(_Remote(url or _DEFAULT_URL, api_key, model, sampling), system_prompt)


def _converse(partner: _Partner, system_prompt: str) -> None:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  (gives `input` its line editing)

        print("/clear starts again, Ctrl-C stops a reply, Ctrl-D leaves.")
    partner.start(system_prompt)
    with suppress(EOFError):
        while True:
            question = input("> " if is_terminal else "").strip()
            if question == "/clear":
                partner.start(system_prompt)
            elif question:
                try:
                    partner.ask(question, _show)
                except KeyboardInterrupt:
                    if not is_terminal:
                        raise
                except InvalidRequestError as error:
                    if not is_terminal:
                        raise
                    _show(f"error: {error}")
                print(flush=True)


def _show(text: str) -> None:
    print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)


class _Local:
    def __init__(self, model: str, settings: dict[str, Any], sampling: dict[str, Any]) -> None:
        from gaudi_serve import Pipeline, SamplingParams

        self._params = SamplingParams.parse(sampling)
        self._pipeline = Pipeline(model, **settings)

    def start(self, system_prompt: str) -> None:
        self._pipeline.start_chat(system_prompt)

    def ask(self, question: str, put: Callable[[str], None]) -> None:
        (result,) = self._pipeline.generate(question, self._params, streamer=put)
        if result.error:
            raise InvalidRequestError(result.error)


class _Remote:
    def __init__(
        self, url: str, api_key: str | None, model: str | None, sampling: dict[str, Any]
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        self._messages: list[dict[str, str]] = []
        try:
            model = model or json.loads(b"".join(self._call("/v1/models")))["data"][0]["id"]
        except (json.JSONDecodeError, LookupError, TypeError):
            raise StartupError(f"{self._url} does not list its models as OpenAI does") from None
        self._fields = {"model": model, "stream": True} | sampling

    def start(self, system_prompt: str) -> None:
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def ask(self, question: str, put: Callable[[str], None]) -> None:
        messages = [*self._messages, {"role": "user", "content": question}]
        answer = ""
        for line in self._call("/v1/chat/completions", self._fields | {"messages": messages}):
            data = line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b"{}"
            if data == b"[DONE]":
                self._messages = [*messages, {"role": "assistant", "content": answer}]
                return
            chunk = json.loads(data)
            if "error" in chunk:
                raise InvalidRequestError(chunk["error"]["message"])
            for choice in chunk.get("choices", ()):
                put(text := choice["delta"].get("content") or "")
                answer += text
        raise InvalidRequestError("the reply was cut short")

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        try:
            data = json.dumps(body).encode() if body else None
            request = Request(self._url + path, data, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
            with urlopen(request, timeout=_TIMEOUT_S) as response:
                yield from response
        except HTTPError as error:
            reason = error.read(1000).decode(errors="replace")
            with suppress(ValueError, LookupError, TypeError):
                reason = json.loads(reason)["error"]["message"]
            raise InvalidRequestError(f"HTTP {error.code}: {reason}") from None
        except (OSError, HTTPException) as error:
            raise InvalidRequestError(f"cannot reach {self._url}: {error}") from None
