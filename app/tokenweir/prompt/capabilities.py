"""What a chat template can and cannot do."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.conversation import Message, Role, Tool
from tokenweir.prompt.message_format import MessageFormat
from tokenweir.prompt.thinking import ThinkingControls, probe_thinking

Kind = Literal["start", "user", "answer", "calls", "result"]

SHORT_ID = "{hash}"  # nine letters or digits
NAMING_ID = "functions.{name}:{index}"


class TemplateCapabilities(Struct, frozen=True):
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
    shows_result_ids: bool = True  # if not, only its place ties a result to its call
    quotes_results: bool = False  # it writes a result as a JSON string, though nothing around it is JSON
    # A message of this role after a result stays there, and leaves all before it as it was, such as the reasoning.
    roles_in_tool_loop: frozenset[Role] = frozenset({"system", "developer", "user"})
    system_role: bool = True
    system_in_tool_loop: bool = True  # some write the system text only beside a final user message
    repeated_system: bool = True
    late_system: bool = True
    developer_role: bool = True
    empty_messages: bool = True
    without_user: bool = True  # a conversation that has no user message
    replies_to_answer: bool = True  # it opens a reply after a last message of the assistant's
    reads_documents: bool = True
    shows_whole_schemas: bool = True  # it prints a tool's schema as JSON, whatever is in it
    refused_steps: frozenset[tuple[Kind, Kind]] = frozenset()  # from one message to the next
    message_format: MessageFormat = MessageFormat()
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
_DETAIL = "zz_detail"
# No template can know these keywords, so only one that prints a schema as it is shows them all.
_ODD_SCHEMA = {
    "type": "object",
    "properties": {
        "key": {"type": "array", "description": "A key.", "items": {"type": "string", "zz_a": 1}, "zz_b": 2}
    },
    "required": ["key"],
    "zz_c": 3,
}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": "A tool.", "parameters": SCHEMA}}]


def probe_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    probe = _Probe(template, _find_message_format(template))
    capabilities = TemplateCapabilities(
        shows_tools=TOOL_NAME in probe.render(_script("u"), TOOLS),
        system_role=probe.keeps(_script("su")),
        repeated_system=probe.keeps(_script("ssu")),
        late_system=probe.keeps_order(_script("susasu")) and probe.keeps(_script("uasus")),
        developer_role=probe.knows("developer", _script("sduadu")),
        empty_messages=bool(probe.render([Message("user"), Message("assistant"), *_script("u")])),
        without_user=probe.keeps(_script("s")) and bool(probe.render(_script("s"), TOOLS)) and probe.opens_reply("s"),
        replies_to_answer=probe.opens_reply("ua"),
        reads_documents=_DETAIL in probe.render(_script("u"), documents=[{"title": "A", "text": _DETAIL}]),
        shows_whole_schemas=probe.prints(_ODD_SCHEMA),
        message_format=probe.message_format,
        thinking=probe_thinking(lambda kwargs, text: probe.render([Message("user", text)], **kwargs)),
    )
    capabilities = _probe_results(probe, _probe_calls(probe, capabilities))
    scripts = {step: script for step, script in STEP_PROBES.items() if capabilities.renders_calls or "c" not in script}
    if not capabilities.renders_results:
        scripts = {step: script.replace("r", "") for step, script in scripts.items()}
    refused = frozenset(step for step, script in scripts.items() if not probe.keeps(_script(script)))
    return replace(capabilities, refused_steps=refused)


class _Probe(Struct, frozen=True):
    template: ChatTemplate
    message_format: MessageFormat

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **kwargs: Any) -> str:
        """Empty if the template refuses."""
        variables = self.message_format.variables(messages, tools)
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

    def keeps_order(self, messages: Sequence[Message]) -> bool:
        """Some templates gather all the system messages at the top."""
        prompt = self.history(messages)
        places = [prompt.find(message.text) for message in messages if message.text]
        return self.keeps(messages) and places == sorted(places)

    def opens_reply(self, letters: str) -> bool:
        """Whether the prompt ends as it does after a question, or else inside a last message of the assistant's."""
        question = _script("u")
        after_question = self.render(question).rpartition(question[0].text)[2]
        closed = self.render(question, add_generation_prompt=False).rpartition(question[0].text)[2]
        opener = after_question.removeprefix(closed) or after_question
        messages = _script(letters)
        prompt = self.render(messages).rstrip()
        is_continued = messages[-1].role == "assistant" and prompt.endswith(messages[-1].text)
        return is_continued or prompt.endswith(opener.strip())

    def prints(self, schema: Mapping[str, Any]) -> bool:
        function = {"name": TOOL_NAME, "description": "A tool.", "parameters": schema}
        prompt = self.render(_script("u"), [{"type": "function", "function": function}])
        return "".join(json.dumps(schema).split()) in "".join(prompt.split())

    def knows(self, role: Role, messages: Sequence[Message]) -> bool:
        """Many templates print any role that they are given, though the model has never seen it."""
        renamed = [replace(message, role=MADE_UP_ROLE) if message.role == role else message for message in messages]
        echo = self.history(renamed).lower().replace(MADE_UP_ROLE, role)
        return self.keeps(messages) and self.history(messages).lower() != echo

    def speaking(self, **changes: Any) -> "_Probe":
        return _Probe(self.template, replace(self.message_format, **changes))


def _script(letters: str) -> list[Message]:
    return [_message(letter, position) for position, letter in enumerate(letters)]


def _message(letter: str, position: int) -> Message:
    """A role's initial, `r` for a result, `c` for a call, or `t` for text and a call."""
    text = f"Zztext{position}"
    if letter == "c":
        return Message("assistant", calls=[_call(position)])
    if letter == "t":
        return Message("assistant", text, calls=[_call(position)])
    if letter == "r":
        return Message("tool", text, call_id=_call(position - 1).id, name=TOOL_NAME)
    return Message(ROLES[letter], text)


def _call(number: int) -> ToolCall:
    return ToolCall(f"zzcall{number:03}", TOOL_NAME, f'{{"key":  "Zzvalue{number}"}}')  # spaced as no template would


def _find_message_format(template: ChatTemplate) -> MessageFormat:
    plain = _Probe(template, MessageFormat())
    options = product(("string", "parts"), (False, True))
    candidates = (plain.speaking(content=content, needs_tool_list=needs) for content, needs in options)
    probe = next((candidate for candidate in candidates if candidate.keeps(_script("u"))), plain)
    if not probe.keeps(_script("uau")) and probe.speaking(needs_reasoning=True).keeps(_script("uau")):
        probe = probe.speaking(needs_reasoning=True)
    return replace(probe.message_format, arguments=_arguments_form(probe), reasoning=_reasoning_form(probe))


def _arguments_form(probe: _Probe) -> Literal["object", "string", "either"]:
    messages = _script("uc")
    arguments = messages[1].calls[0].arguments
    if arguments not in probe.speaking(arguments="string").history(messages):
        return "object"
    prints_python = repr(json.loads(arguments)) in probe.history(messages)
    if probe.keeps(messages) and not prints_python:
        return "either"
    return "string"


def _reasoning_form(probe: _Probe) -> Literal["field", "part"]:
    messages = [*_script("u"), Message("assistant", "Zzanswer", THOUGHT)]
    as_part = probe.speaking(reasoning="part").history(messages)
    prints_the_list = re.search(f"""["']{THOUGHT}["']""", as_part)
    if THOUGHT in as_part and not prints_the_list and THOUGHT not in probe.history(messages):
        return "part"
    return "field"


def _probe_calls(probe: _Probe, capabilities: TemplateCapabilities) -> TemplateCapabilities:
    if not probe.keeps(_script("uc")):
        return replace(capabilities, renders_calls=False)
    user, turn = _script("ut")
    parallel = probe.keeps([user, Message("assistant", calls=[_call(1), _call(2)])])
    text_beside_calls = probe.keeps([user, turn])
    two_rounds = probe.history(_script("utrtr"))
    return replace(
        capabilities,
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
    if only_id_is_written:
        return NAMING_ID
    return None


def _probe_results(probe: _Probe, capabilities: TemplateCapabilities) -> TemplateCapabilities:
    if capabilities.renders_calls:
        loop = "ucr"
        renders_results = probe.keeps(_script(loop))
    else:  # a template that knows no calls may still print any role that it is given
        loop = "uar"
        renders_results = probe.knows("tool", _script(loop))
    *asked, result = _script(loop)
    strays = [replace(message, call_id="zzstray00") if message.call_id else message for message in _script("urrarau")]
    return replace(
        capabilities,
        renders_results=renders_results,
        unnamed_results=probe.keeps([*asked, replace(result, name=None)]),
        stray_results=probe.keeps(strays),
        shows_result_ids=_shows_result_ids(probe),
        roles_in_tool_loop=_roles_in_tool_loop(probe, capabilities),
        system_in_tool_loop=probe.keeps(_script("s" + loop)) or not probe.keeps(_script(loop)),
    )


def _shows_result_ids(probe: _Probe) -> bool:
    user, turn, result = _script("ucr")
    return probe.history([user, turn, result]).count(turn.calls[0].id) > 1


def _roles_in_tool_loop(probe: _Probe, capabilities: TemplateCapabilities) -> frozenset[Role]:
    roles = {ROLES[letter] for letter in "sdu" if _keeps_tool_loop(probe, letter, capabilities.thinking)}
    if not capabilities.late_system:  # it becomes a user's message
        roles.discard("system")
    if not capabilities.developer_role:  # it becomes a system message
        roles.discard("developer")
        if "system" in roles:
            roles.add("developer")
    return frozenset(roles)


def _keeps_tool_loop(probe: _Probe, letter: str, thinking: ThinkingControls) -> bool:
    user, turn, result, late = _script("ucr" + letter)
    loop = [user, replace(turn, reasoning=THOUGHT), result]
    for kwargs in ({}, thinking.on):  # some templates show past reasoning only while thinking is on
        before, shown, _ = probe.render(loop, TOOLS, **kwargs).partition(result.text)
        if not probe.render([*loop, late], TOOLS, **kwargs).startswith(before + shown):
            return False
    return probe.keeps_order([*loop, late])


def probe_quoted_results(template: ChatTemplate, capabilities: TemplateCapabilities, vocabulary: Vocabulary) -> bool:
    """Whether a result, in quotes and escaped, is all that stands between two control tokens."""
    *loop, result = _script("ucr")
    text = 'Zz"text'
    prompt = _Probe(template, capabilities.message_format).history([*loop, replace(result, text=text)])
    return json.dumps(text) in vocabulary.split(prompt)


class ImageCapabilities(Struct, frozen=True):
    """What a template writes for an image. With no `placeholder`, it knows of none."""

    placeholder: str | None = None
    in_results: bool = False


def probe_images(
    template: ChatTemplate, capabilities: TemplateCapabilities, vocabulary: Vocabulary
) -> ImageCapabilities:
    mark = "Zzimage"
    probe = _Probe(template, replace(capabilities.message_format, image_mark=mark))
    before, after = "Zzbefore", "Zzafter"
    plain = probe.history([Message("user", before + after)])
    prompt = probe.history([Message("user", before + mark + after)])
    new = [piece.text for piece in vocabulary.split(prompt) if not isinstance(piece, str) and piece.text not in plain]
    if not new:
        return ImageCapabilities()
    placeholder = prompt[prompt.index(new[0]) : prompt.rindex(new[-1]) + len(new[-1])]
    *loop, result = _script("ucr")
    return ImageCapabilities(placeholder, placeholder in probe.history([*loop, replace(result, text=before + mark)]))
