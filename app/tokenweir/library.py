"""The Python API: a model's prompts and its decoder, with no server."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenweir.api.chat.request import ChatFields
from tokenweir.api.wire import validate
from tokenweir.codec import Codec
from tokenweir.config_source import ConfigSource, model_config
from tokenweir.decoding.decoder import Decoder, Stop
from tokenweir.decoding.format import Start
from tokenweir.routing.loading import codec_from_source

if TYPE_CHECKING:
    from starlette.types import ASGIApp


@dataclass(frozen=True)
class Prompt:
    """A rendered prompt. A decoder for its reply is made from it."""

    ids: list[int]
    text: str
    _start: Start = field(repr=False)
    _tools: Sequence[Mapping[str, Any]] = field(repr=False)


class Model:
    """A model's template and format, without its weights. `load_model` makes one."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), **fields: Any
    ) -> Prompt:
        """The arguments are those of a chat request: `chat_template_kwargs` and `reasoning_effort`, for instance."""
        if unknown := fields.keys() - ChatFields.model_fields.keys():
            raise TypeError(f"render() takes no {min(unknown)!r}; a template's own go in `chat_template_kwargs`")
        conversation = validate({"messages": messages, "tools": tools, **fields}, ChatFields).conversation()
        prompt = self._codec.render(conversation)
        return Prompt(list(prompt.ids), prompt.text, prompt.start, conversation.tools)

    def decoder(self, prompt: Prompt | None = None, stops: Iterable[Stop | str | int] = ()) -> Decoder:
        """A decoder for the reply to a prompt. With no prompt it looks for no markers, and gives only text."""
        stops = [stops] if isinstance(stops, str) else stops
        if prompt is None:
            return self._codec.decoder(Start(), stops=stops, raw=True)
        return self._codec.decoder(prompt._start, tools=prompt._tools, stops=stops)

    def encode(self, text: str) -> list[int]:
        """The ids of some text, as a model would write it: a marker's spelling becomes its token."""
        return self._codec.vocabulary.tokenizer.encode(text)


def load_model(source: str | Path, **settings: Any) -> Model:
    """Load a hub id or a folder, without its weights. The settings are those of a model in the config file."""
    config = model_config({"tokenizer": str(source), **settings})
    return Model(codec_from_source(str(source), config))


def create_app(config: str | Path | None = None) -> "ASGIApp":
    """The gateway, for an ASGI server of your own, from a config file. Its lifespan has to be run."""
    from tokenweir.server.app import build_app  # the rest of this API needs no web framework

    return build_app(ConfigSource(Path(config) if config else None))
