"""A Responses request's tools as functions, which is all that a model can call, and their calls as items again."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenweir.api.client_tools import OPENAI_TOOLS
from tokenweir.api.content import InputGrammar, free_text_tool, function_tool
from tokenweir.api.wire import Json, TypedWire, Wire, without_nulls
from tokenweir.prompt.conversation import Tool, paragraphs
from tokenweir.prompt.message_format import parse_object

TOOL_SEARCH = "tool_search"
_NAMED = {"name", "namespace", "description", "defer_loading"}


class ShellEnvironment(Wire):
    type: str = "local"


class ResponsesTool(TypedWire):
    """A tool of any type, or a namespace of them."""

    keys_read: ClassVar[Mapping[str, Set[str]]] = {
        "function": {*_NAMED, "parameters", "strict"},
        "custom": {*_NAMED, "format"},
        "namespace": {*_NAMED, "tools"},
        TOOL_SEARCH: {"description", "parameters", "execution"},
        "shell": {"environment"},
        "local_shell": set(),
        "apply_patch": set(),
    }
    neutral: ClassVar[Mapping[str, Any]] = {"allowed_callers": ["direct"], "strict": False}

    type: str = "function"
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    format: InputGrammar = InputGrammar()
    execution: str = "server"
    environment: ShellEnvironment | str = ShellEnvironment()
    tools: list["ResponsesTool"] = []

    @property
    def is_bare(self) -> bool:
        """It has only a name, as a reference to a tool that was defined before has."""
        return self.model_fields_set <= {"type", "name", "namespace"}

    @property
    def is_read(self) -> bool:
        """Any other is hosted."""
        if self.type == TOOL_SEARCH:
            return self.execution == "client"
        if self.type == "shell" and isinstance(self.environment, ShellEnvironment):
            return self.environment.type == "local"
        return self.type in self.keys_read


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    call_type: str = "function_call"
    is_deferred: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    if not namespace:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def as_functions(tools: Sequence[ResponsesTool], group: ResponsesTool | None = None) -> Iterator[tuple[Callee, Tool]]:
    """Hosted tools are left out."""
    group = group or ResponsesTool()
    for tool in tools:
        if not tool.is_read:
            continue
        namespace = group.name or tool.namespace
        name = flat_name(namespace, tool.name)
        description = paragraphs(group.description or "", tool.description or "")
        is_deferred = tool.defer_loading or group.defer_loading
        if tool.type == "namespace":
            yield from as_functions(tool.tools, tool)
        elif tool.type == "function":
            function = function_tool(name, description or None, tool.parameters, tool.strict)
            yield Callee(tool.name, namespace, "function_call", is_deferred), function
        elif tool.type == "custom":
            function = free_text_tool(name, description, tool.format.syntax, tool.format.definition)
            yield Callee(tool.name, namespace, "custom_tool_call", is_deferred), function
        elif tool.type == TOOL_SEARCH:
            function = function_tool(TOOL_SEARCH, description or None, tool.parameters)
            yield Callee(TOOL_SEARCH, None, "tool_search_call"), function
        elif tool.type in OPENAI_TOOLS:  # strict, since the call's item has no room for other arguments
            function = function_tool(tool.type, *OPENAI_TOOLS[tool.type], strict=True)
            yield Callee(tool.type, None, f"{tool.type}_call"), function


def call_fields(call_type: str, text: str) -> Json:
    """What the item for a call to one of OpenAI's own tools has in place of a function's name and arguments."""
    arguments = parse_object(text) or {}
    if call_type == "shell_call":
        return {"action": {"commands": [], "timeout_ms": None, "max_output_length": None} | arguments}
    if call_type == "local_shell_call":
        return {"action": {"type": "exec", "command": [], "env": {}} | arguments}
    if arguments.get("type") != "delete_file":
        arguments.setdefault("diff", "")
    return {"operation": arguments}


def arguments_in(action: Json) -> Json:
    """The arguments of such a call, without what `call_fields` has filled in."""
    filled_in: list[tuple[str, object]] = [("type", "exec"), ("env", {}), ("diff", "")]
    return {key: value for key, value in without_nulls(action).items() if (key, value) not in filled_in}
