"""What a model would write, learned by having its template render replies whose words we know.

Such a reply is a probe. Its sample is the template's rendering of it, less the prompt before it and the end token after
it. A format is derived from the samples, and is then checked against them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from msgspec import structs

from tokenweir.decoding.events import ToolCall
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import TemplateRefusalError
from tokenweir.model.vocabulary import ControlToken
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.capabilities import TemplateCapabilities
from tokenweir.prompt.conversation import Conversation, Effort, Message

# Seams: where one marker may end and the next begin, so that comparing two renderings never cuts a marker in half.

_OPENING, _CLOSING = r"<\[{◁«‹⟨⟦《【「", r">\]}▷»›⟩⟧》】」"
# A word between two tags joins them, since some markers are a name between two tokens.
_SEAM = re.compile(
    rf"""
      (?=\n) | (?<=\n)
    | (?<=[{_CLOSING},;]) (?=[{_OPENING}\],\s])
    | (?<=[\s\[]) (?=[{_OPENING}])
    | (?<=\[) (?=\s)
    | (?<=\s) (?=[\s\]])
    """,
    re.VERBOSE,
)


def pieces(text: str) -> list[str]:
    return list(filter(None, _SEAM.split(text)))


def marks(text: str) -> list[str]:
    """The pieces that are not blank."""
    return [piece.strip() for piece in pieces(text) if piece.strip()]


def shared_start(text: str, other: str) -> str:
    """As many of the first pieces of `text` as `other` starts with."""
    return max(filter(other.startswith, accumulate(pieces(text), initial="")), key=len)


def shared_end(text: str, other: str) -> str:
    ends = accumulate(reversed(pieces(text)), lambda end, piece: piece + end, initial="")
    return max(filter(other.endswith, ends), key=len)


def first_mark(text: str) -> str:
    """The start of a text, to the end of the whitespace after its first mark."""
    if not text.strip():
        return text
    _, _, rest = text.partition(marks(text)[0])
    return text.removesuffix(rest.lstrip())


def last_mark(text: str) -> str:
    """The end of a text, from its last mark on."""
    if text.strip():
        return text[text.rindex(marks(text)[-1]) :]
    return ""


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def trailing_space(text: str) -> str:
    return text.removeprefix(text.rstrip())


def squeezed(text: str) -> str:
    return "".join(text.split())


# Probes. Their words are made up, so that they can be found in a rendering.

QUESTION, THOUGHT, ANSWER = "Zzquestion", "Zzthought", "Zzanswer"
NAMES = ("zz_first", "zz_second")
IDS = ("zzcallone", "zzcalltwo")
# Keys are in alphabetical order, since some templates sort them.
STRINGS = {"zz_a": "Zzalpha", "zz_b": "Zzbeta"}
NUMBER_KEY, NUMBER = "zz_count", 737
CODE_KEY, CODE = "zz_code", 'if a < b && c:\n    say("é" + {b: [a]})'
LIST_KEY = "zz_list"
TYPED = {NUMBER_KEY: NUMBER, "zz_digits": "42", "zz_flag": True, LIST_KEY: ["x", 1.5], "zz_map": {"zz_in": "y"}}

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
_PROPERTIES = {
    key: {"type": _JSON_TYPES[type(value)], "description": "A value."}
    for key, value in {**STRINGS, CODE_KEY: CODE, **TYPED}.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}} for name in NAMES
]


@dataclass(frozen=True, eq=False)
class ProbeReply:
    """A reply that the template is made to render."""

    name: str
    reasoning: str = ""
    text: str = ""
    arguments: list[dict[str, Any]] = field(default_factory=list)  # of each call
    is_essential: bool = True  # if not, a template may write it in a way that no format could read

    @property
    def calls(self) -> list[tuple[str, dict[str, Any]]]:
        return list(zip(NAMES, self.arguments, strict=False))

    @property
    def landmarks(self) -> list[str]:
        """Words that a faithful rendering holds, in order."""
        return [*filter(None, (self.reasoning, self.text)), *NAMES[: len(self.arguments)]]

    @property
    def message(self) -> Message:
        calls = [ToolCall(id, name, json.dumps(values)) for id, (name, values) in zip(IDS, self.calls, strict=False)]
        return Message("assistant", self.text, self.reasoning, calls)


TEXT = ProbeReply("text", text=ANSWER)
REASONING_THEN_TEXT = ProbeReply("reasoning, then text", THOUGHT, ANSWER)
CALL = ProbeReply("a call", arguments=[STRINGS])
TWO_CALLS = ProbeReply("two calls", arguments=[STRINGS, STRINGS])
TEXT_THEN_CALL = ProbeReply("text, then a call", text=ANSWER, arguments=[STRINGS], is_essential=False)
REASONING_THEN_CALL = ProbeReply("reasoning, then a call", THOUGHT, arguments=[STRINGS])
NO_ARGUMENTS = ProbeReply("no arguments", arguments=[{}], is_essential=False)
TYPED_ARGUMENTS = ProbeReply("typed arguments", arguments=[TYPED], is_essential=False)
CODE_ARGUMENT = ProbeReply("code as an argument", arguments=[{CODE_KEY: CODE}], is_essential=False)
PROBES = (
    TEXT,
    REASONING_THEN_TEXT,
    CALL,
    TWO_CALLS,
    TEXT_THEN_CALL,
    REASONING_THEN_CALL,
    NO_ARGUMENTS,
    TYPED_ARGUMENTS,
    CODE_ARGUMENT,
)


# Where a rendered reply ends, and with which token.

_MOST_WORDS_IN_MARKERS = 8
_UP_TO_LAST_PROBE_WORD = re.compile(r".*zz\w+", re.DOTALL | re.IGNORECASE)


class Endings:
    """`replies` are renderings from the start of a reply on. `header` is what lies between a question and its reply."""

    def __init__(self, files: ModelFiles, header: str, replies: Mapping[ProbeReply, str]) -> None:
        self._vocabulary, self._known_ids, self._replies = files.vocabulary, files.end_ids, replies
        turns = (reply for probe, reply in replies.items() if self.is_one_turn(probe))
        self._inside_turns = {token for reply in turns for token in self._tokens(_split(reply)[0])}
        self._between_turns = set(self._tokens(header)) - self._inside_turns
        self._text_has_end = bool(self._tokens(_split(replies.get(TEXT, ""))[1]))

    def is_one_turn(self, probe: ProbeReply) -> bool:
        """Some templates give each call a turn of its own."""
        reply = self._replies[probe]
        inside = reply[reply.index(probe.landmarks[0]) : reply.rindex(probe.landmarks[-1])]
        return self._known_ids.isdisjoint(token.id for token in self._tokens(inside))

    def cut(self, probe: ProbeReply) -> str:
        """The reply up to its end token."""
        body, tail = _split(self._replies[probe])
        token = self._own_token(probe)
        if token:
            tail = tail.partition(token.text)[0]
        for header in self._between_turns:
            before, _, after = tail.partition(header.text)
            if len(after.split()) > _MOST_WORDS_IN_MARKERS:  # the template goes on with a message of its own
                tail = before
        return body + tail

    def token(self, probe: ProbeReply, followed: str) -> ControlToken | None:
        """`followed` is a rendering up to the next message's text: that message's first token may be the only end."""
        if token := self._own_token(probe):
            return token
        first = next(iter(self._tokens(followed.partition(self._replies[probe].strip())[2])), None)
        if first in self._inside_turns:
            return None
        return first

    def _own_token(self, probe: ProbeReply) -> ControlToken | None:
        closing = self._closing_tokens(probe)
        if likeliest := max(filter(self._signs_of_ending, closing), key=self._signs_of_ending, default=None):
            return likeliest
        # Where text needs no end token, the last token after calls is rather their closer.
        if closing and self._text_has_end:
            return closing[-1]
        return None

    def _signs_of_ending(self, token: ControlToken) -> int:
        return (token.id in self._known_ids) + (token in self._between_turns)

    def _closing_tokens(self, probe: ProbeReply) -> list[ControlToken]:
        tokens = self._tokens(_split(self._replies[probe])[1])
        return [token for token in tokens if token.id in self._known_ids or token not in self._inside_turns]

    def _tokens(self, text: str) -> list[ControlToken]:
        return [piece for piece in self._vocabulary.split(text) if not isinstance(piece, str) and piece.text.strip()]


def _split(reply: str) -> tuple[str, str]:
    """A reply up to the last of the probe's own words, and the rest."""
    body = _UP_TO_LAST_PROBE_WORD.match(reply)
    if body:
        return (body[0], reply[body.end() :])
    return ("", reply)


# Samples.

_FOLLOW_UP = "Zzfollowup"


@dataclass(frozen=True)
class TemplateSample:
    prompt: str  # from the end of the question on
    output: str


@dataclass(frozen=True)
class Samples:
    """A probe that the template refuses, or renders only in part, has no sample."""

    by_probe: Mapping[ProbeReply, TemplateSample]
    thinking_prompt: str  # from the end of the question on, with thinking switched on
    direct_prompt: str  # the same, with thinking switched off
    instructions: str  # a whole prompt, with tools
    thinking_instructions: str  # a whole prompt, without tools and with thinking switched on
    other_prompts: str  # whatever else was rendered around the replies
    end_ids: frozenset[int]

    def output(self, probe: ProbeReply) -> str:
        if probe in self.by_probe:
            return self.by_probe[probe].output
        return ""


def render_samples(files: ModelFiles, capabilities: TemplateCapabilities) -> Samples:
    render = partial(_render, files, capabilities)
    thinking, direct = _after_question(render("high")), _after_question(render("none"))
    whole = {}
    for probe in PROBES:
        if not _can_render(probe, capabilities):
            continue
        if probe.reasoning:
            whole[probe] = _align(_after_question(render("high", probe.message)), thinking)
        else:
            whole[probe] = _align(_after_question(render("none", probe.message)), thinking, direct)
    whole = {probe: sample for probe, sample in whole.items() if _is_faithful(probe, whole)}
    endings = Endings(files, thinking, {probe: sample.output for probe, sample in whole.items()})
    by_probe = {
        probe: replace(sample, output=endings.cut(probe))
        for probe, sample in whole.items()
        if endings.is_one_turn(probe)
    }
    # A template may show the end token only once another message follows the reply.
    next_messages = {
        TEXT: Message("user", _FOLLOW_UP),
        CALL: Message("tool", _FOLLOW_UP, call_id=IDS[0], name=NAMES[0]),
    }
    followed = {probe: render("none", probe.message, following) for probe, following in next_messages.items()}
    ends = (
        endings.token(probe, text.partition(_FOLLOW_UP)[0]) for probe, text in followed.items() if probe in by_probe
    )
    without_tools = _render(files, structs.replace(capabilities, shows_tools=False), "high")
    others = "\0".join([*followed.values(), render("medium"), render("low")])
    end_ids = frozenset(token.id for token in ends if token)
    return Samples(by_probe, thinking, direct, render(None), without_tools, others, end_ids)


def _render(files: ModelFiles, capabilities: TemplateCapabilities, effort: Effort | None, *replies: Message) -> str:
    """Empty if the template refuses."""
    conversation = Conversation(
        [Message("user", QUESTION), *replies],
        TOOLS if capabilities.shows_tools else (),
        effort=effort,
        ending="closed" if replies else "reply",
    )
    try:
        return render_text(files.template, capabilities, conversation)
    except TemplateRefusalError:
        return ""


def _after_question(rendering: str) -> str:
    return rendering.rpartition(QUESTION)[2]


def _can_render(probe: ProbeReply, capabilities: TemplateCapabilities) -> bool:
    if not probe.arguments:
        return True
    is_one_turn = (capabilities.parallel_calls or len(probe.arguments) == 1) and (
        capabilities.text_beside_calls or not probe.text
    )
    return capabilities.renders_calls and is_one_turn


def _align(rendering: str, *prompts: str) -> TemplateSample:
    """A past reply often lacks the last part of the prompt, such as the opener of its reasoning."""
    prompt = max((shared_start(prompt, rendering) for prompt in prompts), key=len)
    output = rendering.removeprefix(prompt)
    for whole in prompts:
        # The role's label is the prompt's, even if a past reply has other whitespace after it.
        if len(whole.rstrip()) > len(prompt) and rendering.startswith(whole.rstrip()):
            prompt = whole
            output = rendering.removeprefix(whole.rstrip()).lstrip()
    if output.startswith(THOUGHT):
        return TemplateSample(prompts[0], output)
    return TemplateSample(prompt, output)


def _is_faithful(probe: ProbeReply, samples: Mapping[ProbeReply, TemplateSample]) -> bool:
    output = samples[probe].output
    if probe.text and probe.arguments and output.replace(ANSWER, THOUGHT) == samples[REASONING_THEN_CALL].output:
        return False  # the template turns such text into reasoning
    return re.search(".*".join(probe.landmarks), output, re.DOTALL) is not None
