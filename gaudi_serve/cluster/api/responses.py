"""`/v1/responses`: a chat reply's parts, retold as output items and their events."""

import secrets
from itertools import count
from typing import Any

from msgspec.json import encode

from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.cluster.api.reply import Json, Reply, Service
from gaudi_serve.cluster.api.responses_body import ResponsesBody
from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.formats import END_THINK
from gaudi_serve.frontend.frontend import Frontend
from gaudi_serve.frontend.generation import Prompt
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.frontend.reply_parser import Kind, ReplyParser, new_call
from gaudi_serve.messages import FinishReason

# For each kind of item: the prefix of its id, and what the events call its text.
_NAMES = {
    Kind.CONTENT: ("msg", "output_text"),
    Kind.REASONING: ("rs", "reasoning_text"),
    Kind.CALL: ("fc", "function_call_arguments"),
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"text", "tool_choice", "tools", "top_logprobs"}


class _Item:
    def __init__(self, kind: Kind, index: int, name: str) -> None:
        prefix, self.text_name = _NAMES[kind]
        self.kind = kind
        self.id = f"{prefix}_{secrets.token_hex(12)}"
        self.status = "in_progress"
        self.pieces: list[str] = []
        self.logprobs: list[Json] = []
        self.place: Json = {"item_id": self.id, "output_index": index}
        if kind is Kind.CALL:
            self._call = {"call_id": new_call(name)["id"], "name": name}
        else:
            self.place["content_index"] = 0

    def part(self) -> Json:
        part: Json = {"type": self.text_name, "text": "".join(self.pieces)}
        if self.kind is Kind.CONTENT:
            part |= {"annotations": [], "logprobs": self.logprobs}
        return part

    def as_json(self) -> Json:
        item: Json = {"id": self.id, "status": self.status}
        if self.kind is Kind.CALL:
            return item | {"type": "function_call", "arguments": "".join(self.pieces)} | self._call
        item["content"] = [] if self.status == "in_progress" else [self.part()]
        if self.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


class ResponsesReply(Reply):
    """A response to some input. Nothing is stored, so each request holds its whole history."""

    body_type = ResponsesBody
    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesBody, account: str) -> None:
        self._body = body
        try:
            super().__init__(service, body, account)
        except InvalidRequestError as error:
            if error.field != "messages":
                raise
            raise type(error)(str(error).replace("messages", "input", 1), "input") from None
        (self._generation,) = self.job.generations
        self._parser = ReplyParser(self._generation.prompt.reply)
        self._items: list[_Item] = []
        self._events: list[bytes] = []
        self._numbers = count()
        self._unsent_logprobs: list[Json] = []
        for name in "created", "in_progress":
            self._emit(name, {"response": self._response("in_progress")})

    def _params(self) -> SamplingParams:
        body = self._body
        return body.params(
            max_tokens=body.max_output_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.wants_logprobs else None,
        )

    def _prompts(self, frontend: Frontend) -> list[Prompt]:
        self._end_of_thought = frontend.vocabulary.added_token_ids.get(END_THINK)
        return [frontend.chat_prompt(self._body.conversation(), self.params)]

    def whole(self) -> Json:
        self._read()
        return self._finish()

    def events(self) -> bytes:
        if self.job.take_changed():
            self._read()
        return self._take_events()

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            cause = {"code": "server_error", "message": str(error)}
            self._emit("failed", {"response": self._response("failed") | {"error": cause}})
            self._emit_named("error", cause | {"param": None} | error.as_json())
        else:
            response = self._finish()
            self._emit(response["status"], {"response": response})
        return self._take_events()

    def _read(self) -> None:
        generation = self._generation
        output = generation.take()
        if self._body.wants_logprobs:
            new = generation.token_ids[output.start :], generation.logprobs[output.start :]
            self._unsent_logprobs += self._logprobs.for_chat(*new)
        for kind, text in self._parser.feed(output.text, generation.finish_reason is not None):
            if kind is Kind.CALL:
                self._open(kind, text)
            elif kind is not Kind.REASONING or self._body.include_reasoning:
                if kind is not Kind.ARGUMENTS and (
                    not self._items or self._items[-1].kind is not kind
                ):
                    self._open(kind)
                self._extend(text)

    def _open(self, kind: Kind, name: str = "") -> None:
        self._close("completed")
        item = _Item(kind, len(self._items), name)
        self._emit("output_item.added", {"output_index": len(self._items), "item": item.as_json()})
        self._items.append(item)
        if kind is not Kind.CALL:
            self._emit("content_part.added", item.place | {"part": item.part()})

    def _extend(self, text: str) -> None:
        item = self._items[-1]
        item.pieces.append(text)
        fields: Json = {"delta": text}
        if item.kind is Kind.CONTENT:
            fields["logprobs"], self._unsent_logprobs = self._unsent_logprobs, []
            item.logprobs += fields["logprobs"]
        self._emit(f"{item.text_name}.delta", item.place | fields)

    def _close(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        whole = item.as_json()
        if item.kind is Kind.CALL:
            done = {"name": whole["name"], "arguments": whole["arguments"]}
            self._emit(f"{item.text_name}.done", item.place | done)
        else:
            part = item.part()
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit(f"{item.text_name}.done", item.place | done)
            self._emit("content_part.done", item.place | {"part": part})
        self._emit("output_item.done", {"output_index": len(self._items) - 1, "item": whole})

    def _finish(self) -> Json:
        is_cut = self._generation.finish_reason is FinishReason.LENGTH or self._parser.is_in_call
        status = "incomplete" if is_cut else "completed"
        if not self._items:
            self._open(Kind.CONTENT)
        self._close(status)
        details = {"reason": "max_output_tokens"} if is_cut else None
        return self._response(status) | {"incomplete_details": details, "usage": self._usage()}

    def _response(self, status: str) -> Json:
        sampling = self._generation.request.sampling
        return self._body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [item.as_json() for item in self._items],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def _usage(self) -> Json:
        num_input, num_cached, num_output = self.job.usage()
        token_ids, num_reasoning = self._generation.token_ids, 0
        if self._parser.has_reasoned and self._end_of_thought is not None:
            has_end = self._end_of_thought in token_ids
            num_reasoning = token_ids.index(self._end_of_thought) + 1 if has_end else num_output
        return {
            "input_tokens": num_input,
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": num_reasoning},
            "total_tokens": num_input + num_output,
        }

    def _emit(self, name: str, fields: dict[str, Any]) -> None:
        self._emit_named(f"response.{name}", fields)

    def _emit_named(self, name: str, fields: dict[str, Any]) -> None:
        if self.is_streamed:
            event = {"type": name, "sequence_number": next(self._numbers)} | fields
            self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), encode(event)))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
