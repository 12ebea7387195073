"""`/tokenize` and `/detokenize`, as vLLM has them."""

from pydantic import RootModel

from gaudi_serve.cluster.api.fields import ModelField
from gaudi_serve.cluster.api.reply import Json, Service
from gaudi_serve.frontend.conversation import Conversation
from gaudi_serve.frontend.params import TokenIds


class TokenizeFields(ModelField):
    return_token_strs: bool = False


class TokenizeText(TokenizeFields):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeFields, Conversation):
    unsupported = {"chat_template": ()}


class TokenizeBody(RootModel[TokenizeText | TokenizeChat]):
    """For the OpenAPI schema."""


class DetokenizeBody(ModelField):
    tokens: TokenIds


def tokenize(service: Service, values: Json) -> Json:
    frontend = service.frontend
    body = (TokenizeChat if values.get("messages") is not None else TokenizeText).parse(values)
    service.find_adapter(body.model)
    text = body.prompt if isinstance(body, TokenizeText) else frontend.template.render(body)[0]
    token_ids = frontend.encode(text, body.add_special_tokens, "prompt")
    spell = frontend.checkpoint.tokenizer.convert_ids_to_tokens
    return {
        "count": len(token_ids),
        "max_model_len": frontend.checkpoint.max_model_len,
        "tokens": token_ids,
        "token_strs": spell(token_ids) if body.return_token_strs else None,
    }


def detokenize(service: Service, values: Json) -> Json:
    body = DetokenizeBody.parse(values)
    service.find_adapter(body.model)
    service.frontend.resolver.check_token_ids(body.tokens, "tokens")
    return {"prompt": service.frontend.vocabulary.decode(body.tokens)}
