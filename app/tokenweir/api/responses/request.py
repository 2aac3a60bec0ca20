"""A Responses request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from tokenweir.api.responses.encoder import ResponseFrames, ResponsesEncoder
from tokenweir.api.responses.items import SEND_THE_HISTORY, Item, read_items
from tokenweir.api.responses.tools import ResponsesTool, as_functions, flat_name
from tokenweir.api.sampling import NamedSchema, Probability, Temperature, TokenLimit, sampling_fields
from tokenweir.api.wire import ApiRequest, Encoder, Json, Wire
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message

_NEED_STORAGE = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "metadata")


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ChosenTool(Wire):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["ChosenTool"] = []


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Wire):
    format: TextFormat = TextFormat()


class ReasoningEffort(Wire):
    effort: Effort | None = None


class ResponsesRequest(ApiRequest):
    input: Annotated[list[Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningEffort = ReasoningEffort()
    max_output_tokens: TokenLimit | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_logprobs: Literal[0] = 0
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False
    prompt: Any = None

    def generation(self) -> GenerationRequest:
        if name := next((name for name in _NEED_STORAGE if getattr(self, name)), None):
            raise RequestError(f"`{name}` is not supported: {SEND_THE_HISTORY}", param=name)
        if not (
            messages := [Message("system", self.instructions or "")] * bool(self.instructions) + read_items(self.input)
        ):
            raise RequestError("`input` is needed", param="input")
        tools = [function for _, function in as_functions(self.tools)]
        extensions = {"cache_salt": self.cache_salt} if self.cache_salt else None
        return GenerationRequest(
            Conversation(messages, tools, self.chat_template_kwargs, self.reasoning.effort),
            max_tokens=self.max_output_tokens,
            sampling=sampling_fields(temperature=self.temperature, top_p=self.top_p, extensions=extensions),
            tool_choice=self._tool_choice(),
            answer=None if self.text.format.type == "text" else self.text.format.constraint(),
            affinity=self.prompt_cache_key,
        )

    def encoder(self, job: Job) -> Encoder:
        callees = {function["function"]["name"]: callee for callee, function in as_functions(self.tools)}
        return ResponsesEncoder(ResponseFrames(self._echo(job.model.name)), job, callees)

    def refusal_as_stream(self, error: RequestError) -> bytes:
        """Codex compacts its history only on this event. To it, a 400 is just an invalid request."""
        if not (self.stream and isinstance(error, ContextOverflowError)):
            return b""
        frames = ResponseFrames(self._echo(self.model or ""))
        return frames.start() + frames.fail(error)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            names = [flat_name(tool.namespace, tool.name) for tool in choice.tools if tool.name]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", [flat_name(choice.namespace, choice.name) or choice.type], parallel=False)

    def _echo(self, model: str) -> Json:
        """What a response repeats of its request. It leaves out the tools, which would come with every ping."""
        choice = (
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.model_dump(exclude_unset=True)
        )
        return {"model": model, "tools": [], "tool_choice": choice, **{name: getattr(self, name) for name in _ECHOED}}
