"""A model's vocabulary, template and defaults from a llama-server, for operators who have nothing but its GGUF."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from tokenweir.errors import SetupError, UpstreamError
from tokenweir.model.files import ModelFiles
from tokenweir.model.shipped_templates import shipped_template
from tokenweir.model.source import NAME_THE_MODEL, read_text
from tokenweir.model.template import SUPPLY_A_TEMPLATE, ChatTemplate
from tokenweir.model.vocabulary import ControlToken, Piece, Vocabulary, any_of
from tokenweir.upstream.endpoint import BUSY_STATUSES
from tokenweir.upstream.remote import Tokenized

Shape = TypeVar("Shape")

MORE_THAN_ANY_VOCABULARY = 2**20
LETTER = re.compile("[A-Za-z]")
BRACKETED_NAME = re.compile(r"[<\[].*[^\W\d_].*[>\]]")
# The server drops idle connections as soon as httpx does, and a request can fall between the two.
NO_REUSE = {"Connection": "close"}


class UnusableAnswerError(UpstreamError):
    """The server is up, but will not give what was asked for."""


class KeyRefusedError(UpstreamError):
    """The server wants an API key, or another one."""


class _TokenPiece(msgspec.Struct):
    id: int
    piece: str


class _TokenPieces(msgspec.Struct):
    tokens: list[_TokenPiece]


class _Candidate(msgspec.Struct):
    id: int
    bytes: list[int]


class _Position(msgspec.Struct):
    top_logprobs: list[_Candidate]


class _Bias(msgspec.Struct):
    token: int
    bias: float | None  # minus infinity is written as null


class _Biases(msgspec.Struct):
    logit_bias: list[_Bias] = []


class _Completion(msgspec.Struct):
    completion_probabilities: tuple[_Position]
    generation_settings: _Biases


@dataclass(frozen=True)
class LlamaServer:
    """A blocking client for one model on a llama-server."""

    client: httpx.Client
    model: str | None  # a router needs it with every request

    def ask(self, path: str, shape: type[Shape], body: Mapping[str, Any] | None = None) -> Shape:
        named = {"model": self.model} if self.model else {}
        try:
            if body is None:
                response = self.client.get(path, params=named, headers=NO_REUSE)
            else:
                response = self.client.post(path, json={**body, **named}, headers=NO_REUSE)
        except httpx.RequestError as error:
            raise UpstreamError(f"llama-server did not answer {path}: {error!r}") from error
        if response.status_code in (401, 403):
            raise KeyRefusedError("llama-server refused the gateway's key")
        if not response.is_success:
            failure = UpstreamError if response.status_code in BUSY_STATUSES else UnusableAnswerError
            raise failure(f"llama-server answered {path} with {response.status_code} {response.reason_phrase}")
        try:
            return msgspec.json.decode(response.content, type=shape)
        except ValueError as error:
            raise UnusableAnswerError(f"llama-server's answer to {path} is of an unknown form: {error}") from error

    def tokenize(self, *parts: str | int, parse_special: bool = True, add_special: bool = False) -> list[int]:
        """Each string is encoded by itself, and each id is passed through."""
        body = {"content": parts, "parse_special": parse_special, "add_special": add_special}
        return self.ask("/tokenize", Tokenized, body).tokens


class ServerTokenizer:
    """A tokenizer that asks the server, with one round trip for each text.

    llama.cpp finds its user-defined tokens, such as `<think>`, even in plain text. So each of their spellings is sent
    with a wedge in it: a character that never joins a neighbour in one token, and so can be taken out of the ids again.
    """

    is_remote = True

    def __init__(self, server: LlamaServer, token_bytes: Mapping[int, bytes], user_defined: Iterable[str]) -> None:
        self._server = server
        self._marker_starts = re.compile(f"(?={any_of(user_defined)}).")
        self._wedge = _lone_character(token_bytes)
        self._wedge_ids = {token for token, raw in token_bytes.items() if raw == self._wedge.encode()}

    def encode(self, text: str) -> list[int]:
        return self._server.tokenize(text)

    def encode_prompt(self, text: str, cache_scope: bytes = b"") -> list[int]:
        return self.encode(text)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[int]:
        parts: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, ControlToken):
                parts.append(piece.id)
            elif parts and isinstance(parts[-1], str):
                parts[-1] += piece
            else:
                parts.append(piece)
        wedged = (self._add_wedges(part) if isinstance(part, str) else part for part in parts)
        return self._drop_wedges(self._server.tokenize(*wedged, parse_special=False))

    def _add_wedges(self, text: str) -> str:
        """Where the text has that character itself, it is doubled."""
        return self._marker_starts.sub(lambda start: start[0] + self._wedge, text.replace(self._wedge, self._wedge * 2))

    def _drop_wedges(self, ids: list[int]) -> list[int]:
        kept: list[int] = []
        for are_wedges, group in groupby(ids, key=self._wedge_ids.__contains__):
            run = list(group)
            kept += run[: len(run) // 2] if are_wedges else run
        return kept


def fetch_vocabulary(server: LlamaServer) -> tuple[Vocabulary, frozenset[int]]:
    """The vocabulary, and the ids on which the server ends a reply."""
    bare, wrapped = server.tokenize("a"), server.tokenize("a", add_special=True)
    if not bare or bare[0] not in wrapped:
        raise UnusableAnswerError("llama-server's /tokenize gave no ids")
    token_bytes, end_ids = _list_tokens(server, bare[-1])
    controls = _find_controls(server, token_bytes)
    token_bytes |= {token: control.text.encode() for token, control in controls.items()}
    user_defined = [control.text for control in controls.values() if not control.special]
    vocabulary = Vocabulary(
        ServerTokenizer(server, token_bytes, user_defined),
        {token: raw for token, raw in token_bytes.items() if raw},  # the rest is padding
        controls,
        first_token_drops="one space" if token_bytes[bare[0]].startswith(b" ") else "nothing",
        prefix_ids=tuple(wrapped[: wrapped.index(bare[0])]),
    )
    return vocabulary, frozenset(end_ids & controls.keys())


def _list_tokens(server: LlamaServer, letter: int) -> tuple[dict[int, bytes], set[int]]:
    """Generate one token, and ask for all its rivals: nowhere else does the server tell exact bytes."""
    request = {
        "prompt": [letter],
        "n_predict": 1,
        "n_probs": MORE_THAN_ANY_VOCABULARY,
        "temperature": 0,
        "logit_bias": [[letter, 1000]],  # a token that is part of a character would come without its rivals
        "ignore_eos": True,  # bans every end id, and the answer lists the bans
    }
    answer = server.ask("/completion", _Completion, request)
    token_bytes = {entry.id: bytes(entry.bytes) for entry in answer.completion_probabilities[0].top_logprobs}
    if letter not in token_bytes or len(token_bytes) <= max(token_bytes):
        raise UnusableAnswerError(f"llama-server listed only {len(token_bytes)} of its tokens")
    return token_bytes, {entry.token for entry in answer.generation_settings.logit_bias if entry.bias is None}


def _find_controls(server: LlamaServer, token_bytes: Mapping[int, bytes]) -> dict[int, ControlToken]:
    """A special token is listed without bytes, unless the server runs with `--special`."""
    unspelled = {"content": [token for token, raw in token_bytes.items() if not raw], "with_pieces": True}
    spellings = server.ask("/tokenize", _TokenPieces, unspelled).tokens
    controls = {entry.id: ControlToken(entry.id, entry.piece, special=True) for entry in spellings if entry.piece}
    texts = ((token, raw.decode(errors="replace")) for token, raw in token_bytes.items())
    suspects = {token: text for token, text in texts if _may_be_marker(text)}

    def found_whole(parse_special: bool) -> set[int]:
        """After a space, an ordinary token loses its first sign to that space. An added one is cut out beforehand."""
        ids = server.tokenize("".join(f" {text}" for text in suspects.values()), parse_special=parse_special)
        return {token for before, token in pairwise(ids) if token in suspects and token_bytes[before].isspace()}

    added, user_defined = found_whole(parse_special=True), found_whole(parse_special=False)
    return controls | {token: ControlToken(token, suspects[token], token not in user_defined) for token in added}


def _may_be_marker(text: str) -> bool:
    """A marker starts with a sign, and has a name in it. Only between brackets may that be in any script."""
    if BRACKETED_NAME.fullmatch(text) and "\ufffd" not in text:
        return True
    return bool(LETTER.search(text)) and unicodedata.category(text[0])[0] in "PS" and "\ufffd" not in text


def _lone_character(token_bytes: Mapping[int, bytes]) -> str:
    """An unprintable character that is a token, and is part of no other."""
    alone = {raw[0] for raw in token_bytes.values() if len(raw) == 1}
    joined = set(b"".join(raw for raw in token_bytes.values() if len(raw) > 1))
    for byte in sorted(alone - joined):
        if 0 < byte < 32 and not chr(byte).isspace():
            return chr(byte)
    raise UnusableAnswerError("llama-server's vocabulary is neither byte-level BPE nor SentencePiece with byte tokens")


ORIGIN = "llama-server"
CHATML_MARKER = "<|im_start|>"


class SamplingDefaults(msgspec.Struct):
    """The server's own, as `/props` has them."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = msgspec.field(default=None, name="repeat_penalty")
    seed: int | None = None

    def by_name(self) -> dict[str, float]:
        """All but the seed. The server keeps them in single precision, where 0.8 is 0.800000012."""
        values = msgspec.structs.asdict(self)
        return {name: round(value, 6) for name, value in values.items() if value is not None and name != "seed"}


class _SlotSettings(msgspec.Struct):
    n_ctx: int
    params: SamplingDefaults


class _ModelProps(msgspec.Struct):
    default_generation_settings: _SlotSettings
    chat_template: str = ""
    chat_template_tool_use: str | None = None
    bos_token: str = ""
    eos_token: str = ""


def fetch_files(client: httpx.Client, model: str | None, *, chat_template: Path | None = None) -> ModelFiles:
    """Blocks. `client` has the server's base URL and key, and has to stay open: the encoder goes on using it."""
    server = LlamaServer(client, model)
    try:
        props = server.ask("/props", _ModelProps)
        vocabulary, end_ids = fetch_vocabulary(server)
    except KeyRefusedError as error:
        raise SetupError(f"{error}: set the upstream's `api_key:` in the config") from error
    except UnusableAnswerError as error:
        raise SetupError(f"{error}, so it cannot supply the model's files: {NAME_THE_MODEL}") from error
    # For a GGUF that has no BOS, the server names some ordinary token.
    reported = {"bos_token": props.bos_token, "eos_token": props.eos_token}
    named_tokens = {name: text for name, text in reported.items() if text in vocabulary.controls_by_text}
    if chat_template:
        template, template_origin = ChatTemplate(read_text(chat_template), named_tokens), str(chat_template)
    else:
        template, template_origin = _own_template(props, vocabulary, named_tokens)
    settings = props.default_generation_settings
    return ModelFiles(
        vocabulary,
        template,
        end_ids | vocabulary.ids_named(props.eos_token),
        sampling_defaults=settings.params.by_name(),
        context_length=settings.n_ctx or None,
        vocabulary_origin=ORIGIN,
        template_origin=template_origin,
    )


def _own_template(props: _ModelProps, vocabulary: Vocabulary, named_tokens: dict[str, str]) -> tuple[ChatTemplate, str]:
    """The template, and where it was found."""
    if template := servers_template(props.chat_template, props.chat_template_tool_use, vocabulary, named_tokens):
        return template, ORIGIN
    if source := shipped_template(vocabulary, config={}):
        return ChatTemplate(source, named_tokens), "tokenweir, since the model has none"
    raise SetupError(f"llama-server's GGUF has no chat template: {SUPPLY_A_TEMPLATE}")


def servers_template(
    source: str | None, tool_source: str | None, vocabulary: Vocabulary, named_tokens: Mapping[str, str]
) -> ChatTemplate | None:
    """The template that the server reports, made to write here what it writes there."""
    # For a GGUF that has none, the server reports ChatML, whether or not the model knows its markers.
    if not source or (CHATML_MARKER in source and CHATML_MARKER not in vocabulary.controls_by_text):
        return None
    bos = vocabulary.spell(vocabulary.prefix_ids)
    return ChatTemplate(_completed(source, bos), named_tokens, tool_source and _completed(tool_source, bos))


def _completed(source: str, bos: str) -> str:
    """The server puts BOS before its own prompts, and gives templates today's date. So they may rely on either."""
    if "bos_token" not in source and bos not in source:
        source = "{{ bos_token }}" + source
    if "date_string" in source:
        source = "{% set date_string = date_string | default(strftime_now('%d %b %Y')) %}" + source
    return source
