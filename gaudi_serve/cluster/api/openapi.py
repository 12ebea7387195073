"""Completes the OpenAPI schema, since the routes read their own keys and bodies."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema


def describe(
    app: FastAPI, bodies: Mapping[str, type[BaseModel]], open_paths: Collection[str]
) -> None:
    outline = app.openapi

    @cache
    def complete() -> dict[str, Any]:
        schema = outline()
        references, definitions = models_json_schema(
            [(body, "validation") for body in bodies.values()],
            ref_template="#/components/schemas/{model}",
        )
        components = schema.setdefault("components", {})
        components.setdefault("schemas", {}).update(definitions["$defs"])
        components["securitySchemes"] = {"API key": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"]["default"] = {"description": "An OpenAI error object"}
                if path not in open_paths:
                    operation["security"] = [{"API key": []}, {}]
                if path in bodies:
                    content = {"schema": references[bodies[path], "validation"]}
                    body = {"required": True, "content": {"application/json": content}}
                    operation["requestBody"] = body
        return schema

    app.openapi = complete  # type: ignore[method-assign]
