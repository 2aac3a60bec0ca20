"""A Messages request."""

from collections.abc import Set
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field

from tokenweir.api.anthropic.messages import AnthropicMessage, Content, EffortConfig, MessagesTool, read_turns
from tokenweir.api.history import KEEP_REASONING, Toolbox, hosted_refusal, tidied
from tokenweir.api.sampling import NamedSchema, StopStrings
from tokenweir.api.wire import ApiRequest, Steps, Unread, Wire, with_sampling_fields
from tokenweir.decoding.decoder import Stop
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message, join_texts

THREAD_UNSUPPORTED = "thread_unsupported_request"  # on this code, clients send the whole history


class MessagesToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        if self.type == "any":
            return ToolChoice("required", None, parallel)
        return ToolChoice(self.type, None, parallel)


class ThinkingConfig(Wire):
    """Anthropic's field. Other makers' APIs have taken it over, and added the switches for earlier turns."""

    type: str = "enabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None
    clear_thinking: bool | None = None
    keep: Any = None

    @property
    def template_kwargs(self) -> dict[str, bool]:
        if self.clear_thinking is False or self.keep == "all":
            return KEEP_REASONING
        if self.clear_thinking:
            return {name: not value for name, value in KEEP_REASONING.items()}
        return {}

    def find_unread(self, steps: Steps, found: Unread) -> None:
        super().find_unread(steps, found)
        if self.display not in (None, "summarized"):  # the reasoning is always sent whole
            found.add((*steps, "display"))
        if self.keep not in (None, "all"):
            found.add((*steps, "keep"))


class OutputConfig(EffortConfig):
    format: NamedSchema | None = None


class ContextEdit(Wire):
    """A way in which the server is to shorten the history. The only one that is read asks to keep all reasoning."""

    type: str = ""
    keep: Any = None

    @property
    def keeps_reasoning(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if not self.keeps_reasoning:
            found.add(steps, self.type)


class ContextManagement(Wire):
    edits: list[ContextEdit] = []


class Thread(Wire):
    type: str = "continue"


@with_sampling_fields("messages")
class MessagesRequest(ApiRequest):
    """The body of `/v1/messages`."""

    harmless: ClassVar[Set[str]] = ApiRequest.harmless | {"speed", "inference_geo", "diagnostics", "betas"}
    unasked_effort: ClassVar[Effort | None] = "none"

    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only warms the server's cache
    stop_sequences: StopStrings = []
    mcp_servers: list[Any] = []
    chat_template_kwargs: dict[str, Any] = {}
    context_management: ContextManagement = ContextManagement()
    thread: Thread | None = None
    compaction: Any = None

    def conversation(self) -> Conversation:
        if self.thread and self.thread.type != "create":
            message = "`thread` cannot be continued, since its history is not kept: send all of it as `messages`"
            raise RequestError(message, param="thread", code=THREAD_UNSUPPORTED)
        toolbox = self._toolbox()
        messages = read_turns(self.messages, toolbox)
        if instructions := join_texts(block.text for block in self.system):
            messages.insert(0, Message("system", instructions))
        if self.tool_choice.type == "tool":
            toolbox.require([self.tool_choice.name])
        messages = toolbox.without_withdrawn(tidied(messages))
        conversation = Conversation(messages, toolbox.first_tools(), self._template_kwargs(), self._effort())
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            return conversation
        if messages[-1].text or messages[-1].reasoning:  # a prefill
            return replace(conversation, ending="continue")
        return replace(conversation, messages=messages[:-1])

    def generation(self) -> GenerationRequest:
        if self.mcp_servers:
            raise RequestError("`mcp_servers` is not supported: there are no hosted tools", param="mcp_servers")
        if self.compaction:
            message = "`compaction` is not supported: ask the model for a summary in a message"
            raise RequestError(message, param="compaction")
        conversation = self.conversation()
        self._refuse_hosted_tools(conversation)
        request = GenerationRequest(
            conversation,
            max_tokens=self.max_tokens,
            sampling=self.sampling(),
            stops=[Stop(stop) for stop in self.stop_sequences],
            tool_choice=self.tool_choice.read(),
        )
        if shape := self.output_config.format or self.output_format:
            request = replace(request, answer=shape.constraint())
        if self.thinking:
            request = replace(request, thinking_budget=self.thinking.budget_tokens)
        return request

    def find_unread(self, steps: Steps, found: Unread) -> None:
        super().find_unread(steps, found)
        if self.thread:  # it is not kept
            found.add(("thread",))
        if self.thinking is None:
            if self.output_config.effort:
                found.add(("output_config", "effort"))
            for position, turn in enumerate(self.messages):
                if turn.output_config:
                    found.add(("messages", position, "output_config"))
        for position, block in enumerate(self.system):
            if block.type != "text":
                found.add(("system", position))

    def _toolbox(self) -> Toolbox:
        """A deferred tool is held back only if the model has a way to find it, which a hosted search is not."""
        own = [tool for tool in self.tools if not tool.is_hosted]
        has_hosted_search = any(tool.type.startswith("tool_search") for tool in self.tools)
        can_search = not has_hosted_search and not all(tool.defer_loading for tool in own)
        toolbox = Toolbox()
        for tool in own:
            toolbox.declare(tool.as_function(), tool.defer_loading and can_search)
        return toolbox

    def _refuse_hosted_tools(self, conversation: Conversation) -> None:
        hosted = [tool for tool in self.tools if tool.is_hosted]
        for tool in hosted:
            if self.tool_choice.type == "tool" and self.tool_choice.name == tool.name:
                raise hosted_refusal(tool.type, "tool_choice")
        if hosted and self.tool_choice.type != "none" and not conversation.all_tools:
            raise hosted_refusal(hosted[0].type, "tools")

    def _template_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        if any(edit.keeps_reasoning for edit in self.context_management.edits):
            kwargs |= KEEP_REASONING
        if self.thinking:
            kwargs |= self.thinking.template_kwargs
        return kwargs | self.chat_template_kwargs

    def _effort(self) -> Effort | None:
        """At Anthropic an effort alone turns no thinking on."""
        if self.thinking is None:
            return None
        if self.thinking.type == "disabled":
            return "none"
        effort = self.output_config.effort
        for turn in self.messages:
            if turn.output_config:
                effort = turn.output_config.effort or effort
        return effort or "medium"
