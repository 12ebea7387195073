"""Answers a file of requests in OpenAI's batch format, and resumes where an earlier run stopped.

An output line's id holds a format version, a digest of the input and the model, and the number of
its request. So the output alone says what is done, and whether it belongs to this run.
"""

import codecs
import fcntl
import hashlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

from msgspec.json import encode
from tqdm import tqdm

from gaudi_serve.cluster.api.body import parse_object
from gaudi_serve.cluster.api.endpoints import ENDPOINTS, make_reply
from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.cluster.api.reply import Json, Reply, Service
from gaudi_serve.errors import InvalidRequestError, StartupError
from gaudi_serve.frontend.checked import Checked, invalid
from gaudi_serve.local_engine import LocalEngine

_ID_PREFIX = "batch_req_v1"
_REQUESTS_PER_SEAT = 2  # enough that no seat waits, and few enough that memory stays flat


class _Line(Checked):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


def read_requests(path: Path) -> list[bytes]:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise StartupError(f"{path} is in UTF-16; save it as UTF-8")
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in content.splitlines())
    return [line for line in lines if line]


class Output:
    def __init__(self, file: BinaryIO, requests: list[bytes], model_fingerprint: str) -> None:
        """`file` is open for reading and appending."""
        digest = hashlib.sha256(b"\n".join([model_fingerprint.encode(), *requests])).hexdigest()
        self._id_prefix = f"{_ID_PREFIX}_{digest[:24]}_"
        self._file = file
        self.done: set[int] = set()
        self.num_failed = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing to {file.name}") from None
        self._resume()

    def write(self, number: int, custom_id: Any, answer: Json | ApiError) -> None:
        line_id = f"{self._id_prefix}{number}"
        response, error = {"status_code": 200, "request_id": line_id, "body": answer}, None
        if isinstance(answer, ApiError):
            response |= {"status_code": answer.status, "body": answer.as_json()}
            error = {"code": answer.code or "invalid_request", "message": str(answer)}
            self.num_failed += 1
        line = {"id": line_id, "custom_id": custom_id, "response": response, "error": error}
        self._file.write(encode(line) + b"\n")
        self._file.flush()
        self.done.add(number)

    def _resume(self) -> None:
        opening = f'{{"id":"{self._id_prefix}'.encode()
        whole = re.compile(re.escape(opening) + rb'(\d+)".*\}\r?\n')
        self._file.seek(0)
        length = 0
        for line in self._file:
            if match := whole.fullmatch(line):
                self.done.add(int(match[1]))
                self.num_failed += not line.rstrip().endswith(b'"error":null}')
                length += len(line)
            elif not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                self._file.truncate(length)  # the run was stopped while it wrote this line
            else:
                raise StartupError(
                    f"{self._file.name} was not made from this input with this model and its "
                    "settings; remove it, or choose another output file"
                )


def run_batch(service: Service, engine: LocalEngine, requests: list[bytes], output: Output) -> None:
    """Write each answer as soon as it is whole."""
    waiting = _prepare(service, requests, output)
    running: dict[Reply, tuple[int, str]] = {}
    changed: dict[Reply, None] = {}
    with tqdm(total=len(requests), initial=len(output.done), unit="request", disable=None) as bar:
        while len(output.done) < len(requests):
            while len(running) < _REQUESTS_PER_SEAT * engine.spec.max_num_seqs and (
                started := next(waiting, None)
            ):
                number, custom_id, reply = started
                running[reply] = number, custom_id
                reply.job.start(engine, partial(changed.setdefault, reply))
            engine.step()
            for reply in [one for one in changed if one.job.has_ended]:
                failure = reply.job.failure
                answer = ApiError.of_failure(failure) if failure else reply.whole()
                output.write(*running.pop(reply), answer)
            changed.clear()
            bar.update(len(output.done) - bar.n)


def _prepare(
    service: Service, requests: list[bytes], output: Output
) -> Iterator[tuple[int, str, Reply]]:
    """The requests that are still to run. A bad one gets its error line here."""
    first_with_id: dict[str, int] = {}
    for number, request in enumerate(requests, 1):
        custom_id = None
        try:
            values = parse_object(request)
            custom_id = values.get("custom_id")
            line = _Line.parse(values)
            if first_with_id.setdefault(line.custom_id, number) != number:
                raise invalid("custom_id", f"request {first_with_id[line.custom_id]} has it too")
            if line.url not in ENDPOINTS:
                raise invalid("url", f"it must be one of {list(ENDPOINTS)}")
            if line.body.get("stream"):
                raise invalid("stream", "a batch is not streamed")
            if number not in output.done:
                yield number, line.custom_id, make_reply(line.url, service, line.body)
        except (InvalidRequestError, ApiError) as fault:
            if number not in output.done:
                error = fault if isinstance(fault, ApiError) else ApiError.of_invalid(fault)
                output.write(number, custom_id, error)
