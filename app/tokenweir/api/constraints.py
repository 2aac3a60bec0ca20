"""The ways in which a request can ask for an answer of a certain form."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenweir.api.body import Wire
from tokenweir.errors import RequestError
from tokenweir.upstream.interface import Constraint, JsonSchema, Native, OneOf

ANY_OBJECT = JsonSchema({"type": "object"})


class NamedSchema(Wire):
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    def constraint(self) -> JsonSchema:
        return JsonSchema(self.schema_) if self.schema_ else ANY_OBJECT


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> JsonSchema | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise RequestError("`response_format.json_schema` is missing", param="response_format.json_schema")
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.constraint()
        return None if self.type == "text" else ANY_OBJECT


def structured_outputs(outputs: dict[str, Any]) -> Constraint | None:
    """vLLM's field. What every upstream can do is put in the gateway's own terms."""
    match outputs:
        case {"json": dict(schema)} if len(outputs) == 1:
            return JsonSchema(schema)
        case {"json_object": True} if len(outputs) == 1:
            return ANY_OBJECT
        case {"choice": [*choices]} if len(outputs) == 1 and choices and all(isinstance(c, str) for c in choices):
            return OneOf(choices)
    return Native("structured_outputs", outputs) if outputs else None
