"""Conversation in, ids out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenweir.decoding.format import Format
from tokenweir.decoding.start import Start
from tokenweir.model.files import ModelFiles
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.habits import Habits


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    text: str
    start: Start


class Renderer:
    def __init__(
        self,
        files: ModelFiles,
        habits: Habits,
        format: Format,
        *,
        template_kwargs: Mapping[str, Any] = {},
        trust_control_tokens: bool = False,
    ) -> None:
        self._files, self._habits, self._format = files, habits, format

    def render(self, conversation: Conversation) -> Prompt:
        text = render_text(self._files.template, self._habits, conversation)
        return Prompt(self._files.vocabulary.encoder.encode(text), text, Start.after(text, self._format))
