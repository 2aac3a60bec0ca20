"""Making the gateway's prompts agree with those of a server's own chat route.

A server is started with a template and with switches for it, such as `enable_thinking`, and tells only some of that.
But it does tell what prompt it makes of a chat. So its template is tried first and then the model's own, each with
the switches that it knows, until our prompts are the server's. What the config sets is laid over the result.
"""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.errors import RequestError, SetupError, UpstreamError
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.renderer import RESERVED_VARIABLES
from tokenweir.routing.loading import Loader
from tokenweir.upstream.remote import RemoteUpstream
from tokenweir.upstream.tuning import ProbeChat, ServerPrompt
from tokenweir.waiting import in_background

Switches = Mapping[str, Any]
_STAND_IN = "Zzvalue"
_SHOWN = 40  # characters on each side of a difference


@dataclass(frozen=True)
class Agreement:
    """The codec whose prompts are closest to a server's, and where they still part."""

    codec: Codec
    difference: str | None = None


async def agree_with(upstream: RemoteUpstream, own: Codec, config: ModelConfig, loader: Loader) -> Agreement:
    """`own` is the codec of the model's files and the config alone."""
    tuning = upstream.card.tuning
    trials = []
    for codec in await _candidates(upstream, own, config, loader):
        trial = _Trial(codec, tuning.prompts, tuning.template_kwargs)
        if tuning.prompts:
            await in_background(trial.search)
        trials.append(trial)
        if not trial.difference:
            break
    best = min(trials, key=lambda trial: bool(trial.difference))
    switches = {**best.switches, **config.chat_template_kwargs}
    codec = await loader.tuned(own, best.codec.files.template, switches)
    if not best.difference:
        return Agreement(codec)
    advice = upstream.template_advice
    if config.chat_template:
        advice = f"The config's template, {config.chat_template}, is the one that is used"
    return Agreement(codec, f"prompts differ from the server's own: {best.difference}. {advice}")


async def _candidates(upstream: RemoteUpstream, own: Codec, config: ModelConfig, loader: Loader) -> list[Codec]:
    if not config.chat_template:
        with suppress(SetupError):  # it may parse only in the server's own dialect of Jinja
            template = await in_background(partial(upstream.template, own.files.template.named_tokens))
            if template and not _is_same(template, own.files.template):
                return [await loader.tuned(own, template, config.chat_template_kwargs), own]
    return [own]


def _is_same(template: ChatTemplate, other: ChatTemplate) -> bool:
    return template.source.strip() == other.source.strip()


class _Trial:
    """The search for the switches under which one template gives the server's prompts."""

    def __init__(self, codec: Codec, prompts: Mapping[ProbeChat, ServerPrompt], told: Switches) -> None:
        template = codec.files.template
        self.codec = codec
        self.difference: str | None = None
        self._prompts = prompts
        self._not_switches = RESERVED_VARIABLES | {"documents", *template.named_tokens}
        self.switches: Switches = {
            name: value for name, value in told.items() if name in template.source and name not in self._not_switches
        }

    def search(self) -> None:
        """Take the best change for as long as one helps. Blocks."""
        told = self.switches
        score = self._score(told)
        while not all(score):
            best_score, best = self._best_change()
            if best_score <= score:
                break
            score = best_score
            self.switches = best
        differences = (self._difference(chat) for chat in self._prompts if chat.must_agree)
        self.difference = next(filter(None, differences), None)

    def _score(self, switches: Switches) -> list[bool]:
        """Which of the prompts agree. Scores compare as lists do, so the first chat counts most."""
        score = [_agree(self._ids(chat, switches), prompt) for chat, prompt in self._prompts.items()]
        for (chat, prompt), agrees in zip(self._prompts.items(), score, strict=True):
            if isinstance(prompt, int) and chat.must_agree and not agrees:  # one equal count may well be chance
                return [False] * len(score)
        return score

    def _best_change(self) -> tuple[list[bool], Switches]:
        """Of several that do equally well, the first is the smallest."""
        best_score: list[bool] = []
        best = self.switches
        for switches in self._changes():
            score = self._score(switches)
            if score > best_score:
                best_score = score
                best = switches
            if all(score):
                break
        return best_score, best

    def _changes(self) -> Iterator[Switches]:
        """Each setting of the template's thinking, alone and then with one other variable."""
        thinking = self.codec.thinking
        levels = list(thinking.levels.values())
        settings = [{}, thinking.off, thinking.on, *levels, *({**thinking.on, **level} for level in levels)]
        starts = [{**self.switches, **setting} for setting in settings]
        yield from starts
        for name in sorted(self.codec.files.template.variables() - self._not_switches):
            for start in starts:
                for value in (True, False, *self._printed_values(name, start)):
                    yield {**start, name: value}

    def _printed_values(self, name: str, switches: Switches) -> Iterator[str]:
        """If the template prints a variable, such as a model's identity, the text that the server has in its place."""
        spell = self.codec.vocabulary.spell
        for chat, prompt in self._prompts.items():
            ours = spell(self._ids(chat, {**switches, name: _STAND_IN}))
            head, found, tail = ours.partition(_STAND_IN)
            if not found or isinstance(prompt, int):
                continue
            if value := re.fullmatch(f"{re.escape(head)}(.*){re.escape(tail)}", spell(prompt), re.DOTALL):
                yield value[1]
                return

    def _ids(self, chat: ProbeChat, switches: Switches) -> list[int]:
        """Empty if the template refuses."""
        messages = [_message(message) for message in chat.messages]
        try:
            return list(self.codec.render(Conversation(messages, chat.tools, switches)).ids)
        except UpstreamError:  # the server encodes for us, and has failed
            raise
        except RequestError:
            return []

    def _difference(self, chat: ProbeChat) -> str | None:
        ours = self._ids(chat, self.switches)
        theirs = self._prompts[chat]
        if _agree(ours, theirs):
            return None
        if chat.tools and not self.codec.template_shows_tools:
            return None  # the server leaves the tools out, and we describe them in words of our own
        if isinstance(theirs, int):
            return f"{chat.name} has {len(ours)} tokens here, and {theirs} there"
        our_text = self.codec.vocabulary.spell(ours)
        their_text = self.codec.vocabulary.spell(theirs)
        if our_text == their_text:
            at = _shared_length(ours, theirs)
            return (
                f"in {chat.name}, the same text has the ids {ours[at : at + 4]} here, and {theirs[at : at + 4]} there"
            )
        at = _shared_length(our_text, their_text)
        same = our_text[:at]
        here = our_text[at : at + _SHOWN]
        there = their_text[at : at + _SHOWN]
        return f"in {chat.name}, after {same[-_SHOWN:]!r}, we write {here!r} and it writes {there!r}"


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _agree(ours: list[int], theirs: ServerPrompt) -> bool:
    return theirs in (ours, len(ours))


def _message(given: Mapping[str, Any]) -> Message:
    return Message(given["role"], given["content"], given.get("reasoning", ""))
