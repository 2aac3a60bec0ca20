"""A template's own controls for thinking, and how a reasoning effort maps to them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from msgspec import Struct

from tokenweir.prompt.conversation import Effort

EFFORTS: tuple[Effort, ...] = get_args(Effort)
# Each variable that may switch thinking, with the pairs of values, on and off, that it may take.
SWITCHES: dict[str, list[tuple[object, object]]] = {
    "enable_thinking": [(True, False)],
    "thinking": [(True, False)],
    "reasoning": [(True, False)],
    "thinking_mode": [("enabled", "disabled"), ("thinking", "chat"), ("on", "off"), (True, False)],
    "thinking_budget": [(-1, 0)],
}
LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort")
LEVEL_SPELLINGS: dict[str, Effort] = {"no_think": "none", **{effort: effort for effort in EFFORTS}}
USUAL_LEVELS: tuple[Effort, ...] = ("low", "medium", "high")
NO_SUCH_LEVEL = "zzlevel"
OFF_PHRASES = ("/no_think", "/nothink")
QUESTION = "Zzquestion"

Render = Callable[[Mapping[str, Any], str], str]  # the prompt for some variables and a question; "" if refused


class ThinkingControls(Struct, frozen=True):
    on: Mapping[str, Any] = {}
    off: Mapping[str, Any] = {}
    levels: Mapping[Effort, Mapping[str, str]] = {}
    off_phrase: str | None = None  # said in a message, where no variable turns thinking off

    def kwargs(self, effort: Effort) -> dict[str, Any]:
        if effort == "none":
            if self.off:
                return {**self.off, **self.levels.get("none", {})}
            return self._nearest(effort, EFFORTS)
        return {**self.on, **self._nearest(effort, EFFORTS[1:])}

    def _nearest(self, effort: Effort, among: tuple[Effort, ...]) -> dict[str, Any]:
        offered = [level for level in reversed(among) if level in self.levels]  # a tie goes to the higher level
        nearest = min(offered, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)
        if nearest:
            return dict(self.levels[nearest])
        return {}


def probe_thinking(render: Render) -> ThinkingControls:
    on, off = {}, {}
    for name, pairs in SWITCHES.items():
        for yes, no in pairs:
            prompts = {render({name: yes}, QUESTION), render({name: no}, QUESTION)}
            if len(prompts) == 2 and all(prompts):
                on[name], off[name] = yes, no
                break
    found = (_probe_levels(render, on, name) for name in LEVEL_VARIABLES)
    levels: dict[Effort, dict[str, str]] = next(filter(None, found), {})
    if off:
        return ThinkingControls(on, off, levels)
    return ThinkingControls(on, off, levels, _probe_off_phrase(render))


def _probe_off_phrase(render: Render) -> str | None:
    usual = render({}, QUESTION)
    return next((phrase for phrase in OFF_PHRASES if render({}, QUESTION + phrase).replace(phrase, "") != usual), None)


def _probe_levels(render: Render, on: Mapping[str, Any], name: str) -> dict[Effort, dict[str, str]]:
    """A template knows a level if it treats it otherwise than a made-up one."""
    unknown = render({**on, name: NO_SUCH_LEVEL}, QUESTION).lower()
    prompts = {word: render({**on, name: word}, QUESTION).lower() for word in LEVEL_SPELLINGS}
    known = [word for word, prompt in prompts.items() if prompt not in ("", unknown.replace(NO_SUCH_LEVEL, word))]
    if NO_SUCH_LEVEL in unknown:  # it prints any word, but the model was not trained on any word
        known += USUAL_LEVELS
    elif unknown and known:  # all other words mean its default, which the prompt may name
        named = set(re.findall(r"\w+", unknown)) - set(re.findall(r"\w+", prompts[known[0]]))
        known.append(next((effort for effort in EFFORTS if effort in named), "medium"))
    return {LEVEL_SPELLINGS[word]: {name: word} for word in known}
