"""What a chat template can and cannot do."""

import json
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.prompt.conversation import Message, Role, Tool
from tokenweir.prompt.dialect import Dialect
from tokenweir.prompt.thinking import ThinkingControls, probe_thinking

Kind = Literal["start", "user", "answer", "calls", "result"]

SHORT_ID = "{hash}"  # nine letters or digits
NAMING_ID = "functions.{name}:{index}"


class Habits(Struct, frozen=True):
    """Whatever is false here is refused or dropped by the template, and has to be put in another way."""

    shows_tools: bool = True
    renders_calls: bool = True
    renders_later_calls: bool = True  # as it does the first turn's
    calls_without_tools: bool = True  # some models have a second template for tools, and only that one knows calls
    parallel_calls: bool = True  # if not, the turn is split into one for each call
    text_beside_calls: bool = True  # if not, the text gets a turn of its own
    reasoning_beside_both: bool = True  # text and calls; if not, it joins the text
    call_id_form: str | None = None  # with the placeholders {hash}, {name} and {index}
    repeated_ids: bool = True
    renders_results: bool = True
    unnamed_results: bool = True
    stray_results: bool = True  # those that answer no call
    system_role: bool = True
    system_in_tool_loop: bool = True  # some write the system text only beside a final user message
    repeated_system: bool = True
    late_system: bool = True
    developer_role: bool = True
    empty_messages: bool = True
    without_user: bool = True  # a conversation that has no user message
    refused_steps: frozenset[tuple[Kind, Kind]] = frozenset()  # from one message to the next
    dialect: Dialect = Dialect()
    thinking: ThinkingControls = ThinkingControls()


# A probe is a string with one letter for each message. See `_message`.
STEP_PROBES: dict[tuple[Kind, Kind], str] = {
    ("start", "answer"): "au",
    ("start", "calls"): "crau",
    ("user", "user"): "uuau",
    ("answer", "answer"): "uaau",
    ("answer", "calls"): "uacrau",
    ("calls", "user"): "ucu",
    ("calls", "answer"): "ucau",
    ("calls", "calls"): "uccr",
    ("result", "user"): "ucru",
}
ROLES: dict[str, Role] = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "r": "tool"}
MADE_UP_ROLE = cast(Role, "zzrole")
TOOL_NAME = "zz_tool"
THOUGHT = "Zzthought"
SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": "A tool.", "parameters": SCHEMA}}]


def probe_habits(template: ChatTemplate) -> Habits:
    probe = _Probe(template, _find_dialect(template))
    habits = Habits(
        shows_tools=TOOL_NAME in probe.render(_script("u"), TOOLS),
        system_role=probe.keeps(_script("su")),
        repeated_system=probe.keeps(_script("ssu")),
        late_system=probe.keeps(_script("susasu")) and probe.keeps(_script("uasus")),
        developer_role=probe.knows("developer", _script("sduadu")),
        empty_messages=bool(probe.render([Message("user"), Message("assistant"), *_script("u")])),
        without_user=probe.keeps(_script("s")) and bool(probe.render(_script("s"), TOOLS)),
        dialect=probe.dialect,
        thinking=probe_thinking(lambda kwargs, text: probe.render([Message("user", text)], **kwargs)),
    )
    habits = _probe_results(probe, _probe_calls(probe, habits))
    scripts = {step: script for step, script in STEP_PROBES.items() if habits.renders_calls or "c" not in script}
    if not habits.renders_results:
        scripts = {step: script.replace("r", "") for step, script in scripts.items()}
    refused = frozenset(step for step, script in scripts.items() if not probe.keeps(_script(script)))
    return replace(habits, refused_steps=refused)


class _Probe(Struct, frozen=True):
    template: ChatTemplate
    dialect: Dialect

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **kwargs: Any) -> str:
        """Empty if the template refuses."""
        variables = self.dialect.variables(messages, tools)
        try:
            return self.template.render(**{"add_generation_prompt": True, **variables, **kwargs})
        except TemplateRefusalError:
            return ""

    def history(self, messages: Sequence[Message]) -> str:
        uses_tools = any(message.calls for message in messages)
        return self.render(
            messages, TOOLS if uses_tools else (), add_generation_prompt=messages[-1].role != "assistant"
        )

    def keeps(self, messages: Sequence[Message]) -> bool:
        """Whether every text and every argument reaches the prompt."""
        prompt = self.history(messages)
        values = [json.loads(call.arguments)["key"] for message in messages for call in message.calls]
        return bool(prompt) and all(text in prompt for text in [*values, *(message.text for message in messages)])

    def knows(self, role: Role, messages: Sequence[Message]) -> bool:
        """Many templates print any role that they are given, though the model has never seen it."""
        renamed = [replace(message, role=MADE_UP_ROLE) if message.role == role else message for message in messages]
        echo = self.history(renamed).lower().replace(MADE_UP_ROLE, role)
        return self.keeps(messages) and self.history(messages).lower() != echo

    def speaking(self, **changes: Any) -> "_Probe":
        return _Probe(self.template, replace(self.dialect, **changes))


def _script(letters: str) -> list[Message]:
    return [_message(letter, position) for position, letter in enumerate(letters)]


def _message(letter: str, position: int) -> Message:
    """A role's initial, `r` for a result, `c` for a call, or `t` for text and a call."""
    text = f"Zztext{position}"
    if letter in "ct":
        return Message("assistant", text if letter == "t" else "", calls=[_call(position)])
    if letter == "r":
        return Message("tool", text, call_id=_call(position - 1).id, name=TOOL_NAME)
    return Message(ROLES[letter], text)


def _call(number: int) -> ToolCall:
    return ToolCall(f"zzcall{number:03}", TOOL_NAME, f'{{"key":  "Zzvalue{number}"}}')  # spaced as no template would


def _find_dialect(template: ChatTemplate) -> Dialect:
    plain = _Probe(template, Dialect())
    options = product(("string", "parts"), (False, True))
    candidates = (plain.speaking(content=content, needs_tool_list=needs) for content, needs in options)
    probe = next((candidate for candidate in candidates if candidate.keeps(_script("u"))), plain)
    return replace(probe.dialect, arguments=_arguments_form(probe), reasoning=_reasoning_form(probe))


def _arguments_form(probe: _Probe) -> Literal["object", "string", "either"]:
    messages = _script("uc")
    arguments = messages[1].calls[0].arguments
    if arguments not in probe.speaking(arguments="string").history(messages):
        return "object"
    prints_python = repr(json.loads(arguments)) in probe.history(messages)
    return "either" if probe.keeps(messages) and not prints_python else "string"


def _reasoning_form(probe: _Probe) -> Literal["field", "part"]:
    messages = [*_script("u"), Message("assistant", "Zzanswer", THOUGHT)]
    as_part = probe.speaking(reasoning="part").history(messages)
    prints_the_list = re.search(f"""["']{THOUGHT}["']""", as_part)
    return "part" if THOUGHT in as_part and not prints_the_list and THOUGHT not in probe.history(messages) else "field"


def _probe_calls(probe: _Probe, habits: Habits) -> Habits:
    if not probe.keeps(_script("uc")):
        return replace(habits, renders_calls=False)
    user, turn = _script("ut")
    parallel = probe.keeps([user, Message("assistant", calls=[_call(1), _call(2)])])
    text_beside_calls = probe.keeps([user, turn])
    two_rounds = probe.history(_script("utrtr"))
    return replace(
        habits,
        renders_later_calls=not (text_beside_calls and two_rounds and _message("t", 3).text not in two_rounds),
        calls_without_tools=_takes_calls_without_tools(probe),
        parallel_calls=parallel,
        text_beside_calls=text_beside_calls,
        reasoning_beside_both=not text_beside_calls or probe.keeps([user, replace(turn, reasoning=THOUGHT)]),
        call_id_form=_call_id_form(probe),
        repeated_ids=not parallel or _takes_repeated_ids(probe),
    )


def _takes_calls_without_tools(probe: _Probe) -> bool:
    prompt = probe.render(_script("ucrau"))
    return not prompt or "Zzvalue1" in prompt or "Zzvalue1" not in probe.history(_script("ucrau"))


def _takes_repeated_ids(probe: _Probe) -> bool:
    user, once, result = _script("ucr")
    twice = replace(once, calls=[*once.calls, *once.calls])
    return probe.keeps([user, twice, result, result, once, replace(result, text="Zzagain")])


def _call_id_form(probe: _Probe) -> str | None:
    def prompt(**changes: str) -> str:
        return probe.history([*_script("u"), Message("assistant", calls=[replace(_call(1), **changes)])])

    other_id = prompt(id="call_of_another_length")
    if not other_id:
        return SHORT_ID
    only_id_is_written = "call_of_another_length" in other_id and "zz_other" not in prompt(name="zz_other")
    return NAMING_ID if only_id_is_written else None


def _probe_results(probe: _Probe, habits: Habits) -> Habits:
    loop = "ucr" if habits.renders_calls else "uar"
    *asked, result = _script(loop)
    strays = [replace(message, call_id="zzstray00") if message.call_id else message for message in _script("urrarau")]
    return replace(
        habits,
        renders_results=probe.keeps([*asked, result]) if habits.renders_calls else probe.knows("tool", _script(loop)),
        unnamed_results=probe.keeps([*asked, replace(result, name=None)]),
        stray_results=probe.keeps(strays),
        system_in_tool_loop=probe.keeps(_script("s" + loop)) or not probe.keeps(_script(loop)),
    )
