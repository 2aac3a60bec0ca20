"""What the model would write for each probe: the template's rendering of that reply, less the prompt and the end."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from tokenweir.formats import probes
from tokenweir.formats.endings import Endings
from tokenweir.formats.probes import ANSWER, QUESTION, THOUGHT, Probe
from tokenweir.formats.seams import shared_start
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import TemplateRefusalError
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.conversation import Conversation, Effort, Message
from tokenweir.prompt.habits import Habits

_FOLLOW_UP = "Zzfollowup"


@dataclass(frozen=True)
class Sample:
    prompt: str  # from the end of the question on
    output: str


@dataclass(frozen=True)
class Samples:
    """A probe that the template refuses, or renders only in part, has no sample."""

    by_probe: Mapping[Probe, Sample]
    thinking_prompt: str  # from the end of the question on, with thinking switched on
    direct_prompt: str  # the same, with thinking switched off
    instructions: str  # a whole prompt, with tools
    thinking_instructions: str  # a whole prompt, without tools and with thinking switched on
    other_prompts: str  # whatever else was rendered around the replies
    end_ids: frozenset[int]

    def output(self, probe: Probe) -> str:
        return self.by_probe[probe].output if probe in self.by_probe else ""


def render_samples(files: ModelFiles, habits: Habits) -> Samples:
    render = partial(_render, files, habits)
    thinking, direct = _after_question(render("high")), _after_question(render("none"))
    whole = {
        probe: _align(_after_question(render("high", probe.message)), thinking)
        if probe.reasoning
        else _align(_after_question(render("none", probe.message)), thinking, direct)
        for probe in probes.PROBES
        if _can_render(probe, habits)
    }
    whole = {probe: sample for probe, sample in whole.items() if _is_faithful(probe, whole)}
    endings = Endings(files, thinking, {probe: sample.output for probe, sample in whole.items()})
    by_probe = {
        probe: replace(sample, output=endings.cut(probe))
        for probe, sample in whole.items()
        if endings.is_one_turn(probe)
    }
    next_messages = {
        probes.TEXT: Message("user", _FOLLOW_UP),
        probes.CALL: Message("tool", _FOLLOW_UP, call_id=probes.IDS[0], name=probes.NAMES[0]),
    }
    followed = {probe: render("none", probe.message, following) for probe, following in next_messages.items()}
    ends = (
        endings.token(probe, text.partition(_FOLLOW_UP)[0]) for probe, text in followed.items() if probe in by_probe
    )
    without_tools = _render(files, structs.replace(habits, shows_tools=False), "high")
    others = "\0".join([*followed.values(), render("medium"), render("low")])
    end_ids = frozenset(token.id for token in ends if token)
    return Samples(by_probe, thinking, direct, render(None), without_tools, others, end_ids)


def _render(files: ModelFiles, habits: Habits, effort: Effort | None, *replies: Message) -> str:
    """Empty if the template refuses."""
    conversation = Conversation(
        [Message("user", QUESTION), *replies],
        probes.TOOLS if habits.shows_tools else (),
        effort=effort,
        ending="closed" if replies else "reply",
    )
    try:
        return render_text(files.template, habits, conversation)
    except TemplateRefusalError:
        return ""


def _after_question(rendering: str) -> str:
    return rendering.rpartition(QUESTION)[2]


def _can_render(probe: Probe, habits: Habits) -> bool:
    if not probe.arguments:
        return True
    is_one_turn = (habits.parallel_calls or len(probe.arguments) == 1) and (habits.text_beside_calls or not probe.text)
    return habits.renders_calls and is_one_turn


def _align(rendering: str, *prompts: str) -> Sample:
    """A past reply often lacks the last part of the prompt, such as the opener of its reasoning."""
    prompt = max((shared_start(prompt, rendering) for prompt in prompts), key=len)
    output = rendering.removeprefix(prompt)
    return Sample(prompts[0] if output.startswith(THOUGHT) else prompt, output)


def _is_faithful(probe: Probe, samples: Mapping[Probe, Sample]) -> bool:
    output = samples[probe].output
    if probe.text and probe.arguments and output.replace(ANSWER, THOUGHT) == samples[probes.REASONING_THEN_CALL].output:
        return False  # the template turns such text into reasoning
    return re.search(".*".join(probe.landmarks), output, re.DOTALL) is not None
