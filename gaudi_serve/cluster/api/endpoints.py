"""The endpoints that generate, for the HTTP routes and for batch files."""

from typing import Any

from gaudi_serve.cluster.api.chat import ChatReply
from gaudi_serve.cluster.api.completions import CompletionReply
from gaudi_serve.cluster.api.reply import Json, Reply, Service
from gaudi_serve.cluster.api.responses import ResponsesReply

ENDPOINTS: dict[str, type[Reply]] = {
    "/v1/completions": CompletionReply,
    "/v1/chat/completions": ChatReply,
    "/v1/responses": ResponsesReply,
}


def make_reply(path: str, service: Service, values: Json, account: str = "") -> Reply:
    kind = ENDPOINTS[path]
    body: Any = kind.body_type.parse(values)
    return kind(service, body, account)
