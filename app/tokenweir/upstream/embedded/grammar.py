"""Which tokens a constraint allows next, as llguidance works it out."""

import json

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenweir.errors import RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.upstream.interface import Constraint, OneOf


class Grammar:
    """One leg's way through its constraint. Once the value is complete, only the end ids are allowed."""

    def __init__(self, constraint: Constraint, tokenizer: LLTokenizer) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, _source(constraint), log_level=0, limits=limits)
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
        self._encoder = vocabulary.encoder
        self.tokens = [vocabulary.token_bytes.get(token, b"") for token in range(size)]
        self.special_token_ids = [token for token in vocabulary.controls if token < size]
        self.eos_token_id = min(files.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        return self._encoder.encode_pieces([text.decode()])


def _source(constraint: Constraint) -> str:
    if isinstance(constraint, OneOf):
        return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint.choices)
    # Given a choice of whitespace, a small model may write nothing else.
    try:
        return LLMatcher.grammar_from_json_schema(
            json.dumps(dict(constraint.schema)),
            overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    except ValueError as error:
        raise _refusal(str(error)) from error


def _refusal(reason: str) -> RequestError:
    return RequestError("the schema cannot be enforced: " + reason.partition("\n")[0])
