"""Events as chat chunks, in the one shape that every client library reads correctly."""

from collections.abc import Container, Iterable
from itertools import chain, repeat

from tokenweir.api.chat.request import ChatRequest, ReasoningStyle
from tokenweir.api.chunks import ChoiceEncoder
from tokenweir.api.content import FreeTextStream, free_text
from tokenweir.api.wire import Json, to_json
from tokenweir.decoding.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text, Turn, fold
from tokenweir.decoding.format import Delimiters, written
from tokenweir.generation.job import Job
from tokenweir.generation.results import Result, Step
from tokenweir.upstream.interface import ScoredToken

_CHUNK = b'%%b{"index":%%d,"finish_reason":null,"delta":{%b}}]}\n\n'
_PROSE = _CHUNK % b'"%b":%b'
_ARGUMENTS = _CHUNK % b'"tool_calls":[{"index":%d,"function":{"arguments":%b}}]'


class ReasoningRestyler:
    """Gives one reply's reasoning in one of the other ways in which a client can ask for it."""

    def __init__(self, style: ReasoningStyle, markers: Delimiters) -> None:
        self._style = style
        self._markers = markers
        self._run: list[Reasoning] = []

    def restyle(self, step: Step) -> Step:
        pairs: list[tuple[Event, list[ScoredToken]]] = []
        for event, scored in zip(step.events, step.logprobs or repeat([]), strict=False):
            if not isinstance(event, Reasoning):
                pairs += [*self._end_run(), (event, scored)]
                continue
            if self._style == "in content" and self._run:
                pairs.append((Text(event.tokens, event.text), []))
            elif self._style == "in content":
                pairs.append((Text(event.tokens, written(self._markers.open) + event.text), []))
            self._run.append(event)
        if step.outcome:
            pairs += self._end_run()
        restyled = Step(step.choice, [event for event, _ in pairs], step.ids, outcome=step.outcome)
        if step.logprobs is not None:
            restyled.logprobs = [scored for _, scored in pairs]
        return restyled

    def _end_run(self) -> list[tuple[Event, list[ScoredToken]]]:
        run, self._run = self._run, []
        if not run or self._style == "hidden":
            return []
        if self._style == "in content":
            return [(Text(run[-1].tokens, written(self._markers.close)), [])]
        return [(Reasoning(range(run[0].tokens.start, run[-1].tokens.stop), "".join(part.text for part in run)), [])]


class ChatEncoder(ChoiceEncoder):
    """The encoder of `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"
    has_usual_calls = True

    def __init__(self, request: ChatRequest, job: Job) -> None:
        super().__init__(request, job)
        self._reasoning_field = job.reasoning_field
        style = request.reasoning_style
        markers = job.codec.format.reasoning or Delimiters()
        self._restylers = [ReasoningRestyler(style, markers) for _ in range(job.choices) if style != "streamed"]
        has_extras = self._returns_ids or self._options.continuous_usage_stats or job.request.top_logprobs is not None
        self.has_uniform_frames = self.has_usual_calls and not (self._restylers or has_extras)

    def first_chunks(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        others = [self.chunk(choice, role) for choice in range(1, self.job.choices)]
        return b"".join([self.chunk(0, role, self.prompt_fields(0)), *others])

    def step(self, step: Step) -> bytes:
        """Nearly every step is one stretch of text, whose chunk needs only that text filled in."""
        if len(step.events) == 1 and self.has_uniform_frames and not step.outcome:
            event = step.events[0]
            if type(event) is Text:
                return _PROSE % (self._frame_start, step.choice, b"content", to_json(event.text))
            if type(event) is Reasoning:
                return _PROSE % (self._frame_start, step.choice, self._reasoning_field.encode(), to_json(event.text))
            if type(event) is CallArguments:
                return _ARGUMENTS % (self._frame_start, step.choice, event.index, to_json(event.text))
        return super().step(step)

    def deltas(self, step: Step) -> list[Json]:
        if self._restylers:
            step = self._restylers[step.choice].restyle(step)
        deltas = []
        for position, event in enumerate(step.events):
            if delta := self._delta(event, step.choice):
                deltas.append({"delta": delta})
                if step.logprobs and step.logprobs[position]:
                    deltas[-1]["logprobs"] = self._logprobs(step.logprobs[position])
        return deltas

    def empty_delta(self) -> Json:
        return {"delta": {}}

    def whole(self, replies: list[Step], result: Result) -> Json:
        return super().whole(replies, result) | self.prompt_fields(0)

    def whole_choice(self, reply: Step) -> Json:
        if self._restylers:
            reply = self._restylers[reply.choice].restyle(reply)
        logprobs = None
        if self.job.request.top_logprobs is not None:
            logprobs = self._logprobs(chain(*reply.logprobs or ()))
        return {"message": self._message(fold(reply.events)), "logprobs": logprobs}

    def _message(self, turn: Turn) -> Json:
        return chat_message(turn, self._reasoning_field)

    def _delta(self, event: Event, choice: int) -> Json | None:
        if isinstance(event, Text):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return {self._reasoning_field: event.text}
        if isinstance(event, CallArguments):
            return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
        if isinstance(event, CallStart):
            return {"tool_calls": [{"index": event.index, **_call(event.id, event.name, "")}]}
        return None

    def _logprobs(self, scored: Iterable[ScoredToken]) -> Json:
        count = self.job.request.top_logprobs
        content = [
            {**self._token(token, known.logprob), "top_logprobs": [self._token(*top) for top in known.top[:count]]}
            for token, known in scored
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        raw = self.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}


class LegacyCallEncoder(ChatEncoder):
    """For a request with `functions`, whose one call is a `function_call`."""

    has_usual_calls = False

    def ending(self, step: Step) -> Json:
        ending = super().ending(step)
        if ending["finish_reason"] == "tool_calls":
            ending["finish_reason"] = "function_call"
        return ending

    def _delta(self, event: Event, choice: int) -> Json | None:
        delta = super()._delta(event, choice)
        return delta and _with_function_call(delta)

    def _message(self, turn: Turn) -> Json:
        return _with_function_call(super()._message(turn))


def _with_function_call(message: Json) -> Json:
    if calls := message.pop("tool_calls", None):
        message["function_call"] = calls[0]["function"]
    return message


class CustomCallEncoder(ChatEncoder):
    """For a request with `custom` tools, whose calls have a text in place of arguments."""

    has_usual_calls = False

    def __init__(self, request: ChatRequest, job: Job, names: Container[str]) -> None:
        super().__init__(request, job)
        self._names = names
        self._open: dict[int, tuple[FreeTextStream, list[str]]] = {}  # by choice, with its arguments so far

    def _delta(self, event: Event, choice: int) -> Json | None:
        if isinstance(event, CallStart) and event.name in self._names:
            self._open[choice] = FreeTextStream(), []
            return {"tool_calls": [{"index": event.index, **_custom_call(event.id, event.name, "")}]}
        if choice not in self._open or not isinstance(event, CallArguments | CallEnd):
            return super()._delta(event, choice)
        stream, arguments = self._open[choice]
        if isinstance(event, CallArguments):
            arguments.append(event.text)
            text = stream.feed(event.text)
        else:
            del self._open[choice]
            if not event.complete:
                return None
            text = stream.rest("".join(arguments))
        if not text:
            return None
        return {"tool_calls": [{"index": event.index, "custom": {"input": text}}]}

    def _message(self, turn: Turn) -> Json:
        message = super()._message(turn)
        for position, call in enumerate(turn.calls):
            if call.name in self._names:
                message["tool_calls"][position] = _custom_call(call.id, call.name, free_text(call.arguments))
        return message


def chat_encoder(request: ChatRequest, job: Job) -> ChatEncoder:
    """The encoder for the way in which the request has declared its tools."""
    if request.functions and not request.tools:
        return LegacyCallEncoder(request, job)
    if custom := {tool["function"]["name"] for tool in request.tools if tool["type"] == "custom"}:
        return CustomCallEncoder(request, job, custom)
    return ChatEncoder(request, job)


def _custom_call(call_id: str, name: str, text: str) -> Json:
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": text}}


def chat_message(turn: Turn, reasoning_field: str = "reasoning_content") -> Json:
    message: Json = {"role": "assistant", "content": turn.text}
    if not turn.text and (turn.calls or turn.reasoning):
        message["content"] = None
    if turn.reasoning:
        message[reasoning_field] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in turn.calls]
    return message


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
