"""Which tokens a constraint allows next, as llguidance works it out."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenweir.errors import ConstraintRefusedError, RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.upstream.interface import Constraint, JsonSchema, OneOf

# Where only one text can follow, the model still picks its tokens: SentencePiece would encode it with a space before.
NO_FORCING = '%llguidance {"no_forcing": true}'
JSON_OPTIONS = {
    "whitespace_flexible": False,  # given the choice, a small model may write nothing but whitespace
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # read `oneOf` as `anyOf` rather than refuse it
}
LARK_POSITION = re.compile(r"^at \d+\(\d+\): ")  # in an error; it points into a text that the client never saw


class TokenMask:
    """One leg's way through its constraint. Once the value is complete, only the end ids are allowed."""

    def __init__(self, constraint: Constraint, tokenizer: LLTokenizer) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, _lark(constraint), log_level=0, limits=limits)
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        marks = self._matcher.compute_logit_bias()
        self._check()
        return np.frombuffer(marks, np.uint8).astype(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def grammar_tokenizer(files: ModelFiles, vocabulary_size: int) -> LLTokenizer:
    if not files.end_ids:
        raise _refusal("the model names no end token")
    return LLTokenizer(TokenizerWrapper(_Tokens(files, vocabulary_size)), eos_token=sorted(files.end_ids))


class _Tokens:
    """A vocabulary as llguidance reads one. It keeps the `special_token_ids` out of every value."""

    bos_token_id = None

    def __init__(self, files: ModelFiles, size: int) -> None:
        vocabulary = files.vocabulary
        self.tokens = [vocabulary.token_bytes.get(token, b"") for token in range(size)]
        self.special_token_ids = [token for token in vocabulary.controls if token < size]
        self.eos_token_id = min(files.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks for an encoder, but has no use for it under `NO_FORCING`."""
        return []


def _lark(constraint: Constraint) -> str:
    match constraint:
        case OneOf(choices):
            rule = " | ".join(map(json.dumps, choices))
        case JsonSchema(schema):
            rule = "%json " + json.dumps({**_closed(schema), "x-guidance": JSON_OPTIONS})
        case _:
            raise _refusal("the embedded engine takes only JSON schemas")
    return f"{NO_FORCING}\nstart: {rule}"


def _closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """An object that lists its keys gets no others, as on the real servers: a small model invents them without end."""
    return schema if '"allOf"' in json.dumps(schema) else _close(schema)  # parts that are merged have to stay open


def _close(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_close(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}:
        return schema
    closed = schema | {key: _close(schema[key]) for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf"}}
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _close(inner) for name, inner in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required")
    if isinstance(listed, dict) and all(str(key) in listed for key in (required if isinstance(required, list) else ())):
        closed.setdefault("additionalProperties", False)
    return closed


def _refusal(reason: str) -> RequestError:
    summary = LARK_POSITION.sub("", reason.partition("\n")[0])
    return ConstraintRefusedError(f"the schema cannot be enforced: {summary}")
