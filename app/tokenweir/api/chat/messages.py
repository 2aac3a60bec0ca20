"""OpenAI's chat messages and tools, read into a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from tokenweir.api.body import Wire, without_nulls
from tokenweir.api.content import ContentPart, JsonText, as_parts, join_texts
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Conversation, Effort, Message


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool stays a plain dict, since its keys reach the model in the client's order."""
    if tool.get("type") not in (None, "function"):
        raise ValueError("only tools of type `function` are served on this route")
    function = without_nulls(tool["function"]) if isinstance(tool.get("function"), dict) else {}
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError('a tool looks like {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not (isinstance(function.get("parameters", {}), dict) and isinstance(function.get("description", ""), str)):
        raise ValueError("a function's `parameters` must be an object, and its `description` a string")
    return {"type": "function", "function": function}


_FUNCTION = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "description": {"type": "string"}, "parameters": {"type": "object"}},
    "required": ["name"],
}
_TOOL = {
    "type": "object",
    "properties": {"type": {"const": "function"}, "function": _FUNCTION},
    "required": ["function"],
}
ChatTool = Annotated[dict[str, Any], AfterValidator(_function_tool), WithJsonSchema(_TOOL)]


class Function(Wire):
    name: str
    arguments: JsonText = "{}"


class PastCall(Wire):
    id: str = ""
    function: Function


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], BeforeValidator(as_parts)] = ""
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: Any = None

    def read(self, is_newest: bool, position: int) -> Message:
        if self.function_call:
            raise RequestError("`function_call` is not supported: use `tool_calls`", param=f"messages[{position}]")
        text, reasoning = self.content, self.reasoning_content or self.reasoning
        if isinstance(text, list):
            reasoning = reasoning or join_texts(part.as_reasoning() for part in text)
            text = join_texts(part.as_text(is_newest, f"messages[{position}].content") for part in text)
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return Message(self.role, text or self.refusal, reasoning, calls, self.tool_call_id, self.name)


class ToolList(Wire):
    tools: list[ChatTool] = Field(default_factory=list)


class ChatFields(ToolList):
    """All that goes into the prompt."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, effort: Effort | None = None) -> Conversation:
        ending: Literal["reply", "closed"] = "reply" if self.add_generation_prompt else "closed"
        return Conversation(
            _read_messages(self.messages),
            self.tools,
            self.chat_template_kwargs,
            self.reasoning_effort or effort,
            "continue" if self.continue_final_message else ending,
        )


def _read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    newest = max((position for position, message in enumerate(messages) if message.role == "user"), default=None)
    return [message.read(position == newest, position) for position, message in enumerate(messages)]
