"""Tools, calls and results as plain text, for a template that leaves them out."""

import json
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from tokenweir.decoding.format import Calls
from tokenweir.decoding.writing import write_calls
from tokenweir.prompt.adapt import with_system_text
from tokenweir.prompt.calls import as_user_text
from tokenweir.prompt.capabilities import TemplateCapabilities
from tokenweir.prompt.conversation import Conversation, Message, Tool, paragraphs
from tokenweir.prompt.message_format import arguments_object

TAGGED_JSON = Calls(
    open="<tool_call>\n",
    envelope='{"name": "{name}", "arguments": {arguments}}',
    close="\n</tool_call>",
    separator="\n",
)
# Small models are sensitive to this wording: told that they may answer directly, they never call a tool.
INSTRUCTIONS = """\
You are a helpful assistant with access to the following tools:
<tools>
{tools}
</tools>

For each tool call, return the tool's name and arguments in this format:
{example}"""
MORE_TOOLS = """\
You now also have access to the following tools, which you call like the others:
<tools>
{tools}
</tools>"""
AFTER_RESULTS = "If this is all you need, answer the question in plain words."  # or a small model calls again


class ToolWriter:
    """Puts into a conversation's text whatever its template would leave out about tools."""

    def __init__(self, calls: Calls | None) -> None:
        self._calls = calls or TAGGED_JSON

    def fill_in(self, conversation: Conversation, capabilities: TemplateCapabilities) -> Conversation:
        messages, tools = conversation.messages, conversation.tools
        if not capabilities.renders_calls:
            messages = [self._with_calls_as_text(message) if message.calls else message for message in messages]
        if not capabilities.renders_results:
            messages = _with_results_as_text(messages)
        if tools and not capabilities.shows_tools:
            messages, tools = with_system_text(messages, self._instructions(tools)), ()
        return replace(conversation, messages=messages, tools=tools)

    def announce(self, tools: Sequence[Tool], are_first: bool) -> str:
        """For tools that come in mid conversation. Before the first ones, nothing has told the model how to call."""
        if are_first:
            return self._instructions(tools)
        return MORE_TOOLS.format(tools=_listed(tools))

    def _instructions(self, tools: Sequence[Tool]) -> str:
        example = write_calls(self._calls, [("tool_name", {"parameter_name": "value"})])
        return INSTRUCTIONS.format(tools=_listed(tools), example=example.strip())

    def _with_calls_as_text(self, message: Message) -> Message:
        written = write_calls(self._calls, [(call.name, arguments_object(call)) for call in message.calls])
        return replace(message, text=f"{message.text}\n{written.lstrip()}".lstrip("\n"), calls=())


def without_strict(tool: Tool) -> Tool:
    """`strict` is for the gateway. In the prompt, it would change what the model writes."""
    if "strict" not in tool["function"]:
        return tool
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}


def _listed(tools: Sequence[Tool]) -> str:
    return "\n".join(json.dumps(without_strict(tool)["function"], ensure_ascii=False) for tool in tools)


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    told: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run = [Message("user", paragraphs(*(as_user_text(result).text for result in run), AFTER_RESULTS))]
        told += run
    return told
