"""A Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.body import Wire
from tokenweir.api.constraints import NamedSchema
from tokenweir.api.content import function_tool
from tokenweir.api.errors import json_response
from tokenweir.api.intake import Intake
from tokenweir.api.messages.content import Content, Turn, read_messages
from tokenweir.api.messages.encoder import MessagesEncoder
from tokenweir.api.sampling import Probability, StopStrings, Temperature, TokenLimit, TopK, sampling_fields
from tokenweir.api.wire import ApiRequest, Encoder
from tokenweir.decoding.settings import Stop
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort


class MessagesTool(Wire):
    type: str = "custom"  # any other is a tool that Anthropic hosts or defines, and has no schema to show
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class MessagesToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel)


class Thinking(Wire):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(Wire):
    effort: Effort | None = None
    format: NamedSchema | None = None


class MessagesRequest(ApiRequest):
    messages: Annotated[list[Turn], Field(min_length=1)]
    system: Content = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings = []
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    mcp_servers: list[Any] = []

    def conversation(self) -> Conversation:
        messages = read_messages(self.system, self.messages)
        own = (tool for tool in self.tools if tool.type == "custom")
        tools = [function_tool(tool.name, tool.description, tool.input_schema) for tool in own]
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        if is_prefilled and not (messages[-1].text or messages[-1].reasoning):
            messages, is_prefilled = messages[:-1], False
        return Conversation(messages, tools, effort=self._effort(), ending="continue" if is_prefilled else "reply")

    def generation(self) -> GenerationRequest:
        if self.mcp_servers:
            raise RequestError("`mcp_servers` is not supported: there are no hosted tools", param="mcp_servers")
        shape = self.output_config.format or self.output_format
        return GenerationRequest(
            self.conversation(),
            max_tokens=self.max_tokens,
            sampling=sampling_fields(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            stops=[Stop(stop) for stop in self.stop_sequences],
            tool_choice=self.tool_choice.read(),
            answer=shape.constraint() if shape else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def encoder(self, job: Job) -> Encoder:
        return MessagesEncoder(job)

    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


async def count_tokens(request: Request) -> Response:
    intake = Intake(request)
    asked = await intake.read(MessagesRequest)
    codec = (await intake.find(asked.model)).codec
    prompt = await intake.work(lambda: codec.render(asked.conversation()))
    return json_response({"input_tokens": len(prompt.ids)})
