"""Trying a live model: a few questions, whose real output is read as a client's would be."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec

from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.wire import Json, validate
from tokenweir.checking.schema import Schema
from tokenweir.checking.walker import complaint_about
from tokenweir.codec import Codec
from tokenweir.config import Config, ServerConfig
from tokenweir.decoding.events import Turn
from tokenweir.errors import SetupError
from tokenweir.formats.hints import TAG
from tokenweir.generation.choices import Generation
from tokenweir.generation.job import render_job
from tokenweir.generation.results import NoClient
from tokenweir.routing.catalog import Catalog
from tokenweir.routing.replicas import Pool

MAX_TOKENS = 1024
THINKING_BUDGET = 256


def _tool(name: str, description: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_WEATHER = _tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
_DISHES = {"type": "array", "items": {"type": "string"}}
_TABLE = _tool("book_table", "Book a table.", guests={"type": "integer"}, outdoors={"type": "boolean"}, dishes=_DISHES)
_ASK_WEATHER = {"role": "user", "content": "What is the weather in Lisbon right now?"}
_PAST_CALL = {"id": "call00001", "function": {"name": "get_weather", "arguments": '{"city": "Lisbon"}'}}


@dataclass(frozen=True)
class Question:
    """A request, and how many calls a good reply has."""

    name: str
    messages: list[Json]
    tool: Json | None = None
    calls: int = 0
    effort: str = "none"


QUESTIONS = (
    Question("text", [{"role": "user", "content": "Name one colour of the rainbow."}]),
    Question("reasoning", [{"role": "user", "content": "What is 17 times 6? Answer briefly."}], effort="medium"),
    Question("one call", [_ASK_WEATHER], _WEATHER, 1),
    Question("two calls", [{"role": "user", "content": "What is the weather in Lisbon and in Oslo?"}], _WEATHER, 2),
    Question(
        "typed arguments",
        [{"role": "user", "content": "Book a table for 4 guests, outdoors, with the dishes soup and salad."}],
        _TABLE,
        1,
    ),
    Question(
        "a turn after a result",
        [
            _ASK_WEATHER,
            {"role": "assistant", "tool_calls": [_PAST_CALL]},
            {"role": "tool", "tool_call_id": _PAST_CALL["id"], "content": "Sunny, 21 degrees."},
        ],
        _WEATHER,
    ),
)


@dataclass(frozen=True)
class Finding:
    """What came of one question. Only its `problems` mean that an agent cannot rely on the model."""

    question: str
    output: str
    turn: Turn
    slips: list[str]
    problems: list[str]
    remarks: list[str]


async def try_models(config: Config, on_model: Callable[[str, Codec], None]) -> AsyncIterator[Finding]:
    """Put the questions to each model that the config's servers have."""
    catalog = Catalog(config)
    catalog.start()
    try:
        while not catalog.is_started:
            await asyncio.sleep(0.05)
        if not catalog.is_ready:
            raise SetupError("no model can be served; the lines above say why")
        for name in list(catalog.models):
            pool = (await catalog.find(name)).pool()
            on_model(name, pool.codec)
            for replica in pool.model.replicas:
                if replica.prompt_difference:
                    problem = f"at {replica.label}, {replica.prompt_difference}"
                    yield Finding("the server's own prompts", "", Turn(), [], [problem], [])
            for question in QUESTIONS:
                yield await _put(question, pool, config.server)
    finally:
        await catalog.stop()


async def _put(question: Question, pool: Pool, settings: ServerConfig) -> Finding:
    codec = pool.codec
    if question.tool and codec.format.calls is None:
        return Finding(question.name, "", Turn(), [], ["the format has no calls"], [])
    body: Json = {"messages": question.messages, "temperature": 0}
    if question.tool:
        body["tools"] = [question.tool]
    body |= {"max_tokens": MAX_TOKENS, "reasoning_effort": question.effort, "thinking_budget": THINKING_BUDGET}
    request = validate(body, ChatRequest).generation()
    generation = Generation(await asyncio.to_thread(render_job, pool, request, settings))
    await generation.run(NoClient())
    (reply,) = generation.result().replies
    turn = reply.turn
    slips = [slip.what for slip in reply.slips] + [f"mended: {mend.reason}" for mend in reply.mends]
    problems = [f"a marker leaked: {marker}" for marker in _leaks(turn, reply.ids, codec)]
    remarks = []
    if question.tool and question.calls:
        problems += _problems_of_calls(turn, question.tool["function"])
        if any("syntax" in slip for slip in slips):
            problems.append("the model does not write calls as the format has them")
        if 0 < len(turn.calls) < question.calls:
            remarks.append("the model made its calls one at a time")
    elif not (turn.text.strip() or turn.calls):
        problems.append("no answer was read")
    if question.effort != "none" and not turn.reasoning:
        remarks.append("the model did not reason")
    return Finding(question.name, codec.vocabulary.spell(reply.ids), turn, slips, problems, remarks)


def _problems_of_calls(turn: Turn, function: Json) -> list[str]:
    if not turn.calls:
        return ["no call was read"]
    schema = Schema(function["parameters"]).root
    complaints = []
    for call in turn.calls:
        if call.name == function["name"]:
            complaints.append(complaint_about(call.arguments, schema))
        else:
            complaints.append(f"{call.name!r} is no tool")
    return [f"a call is not valid: {complaint}" for complaint in complaints if complaint]


def _leaks(turn: Turn, ids: list[int], codec: Codec) -> list[str]:
    """Tags in the prose, which none of the questions asks for, and hidden tokens that the format has no use for."""
    known = msgspec.json.encode(codec.format).decode().replace('\\"', '"')
    controls = [codec.vocabulary.controls[token] for token in ids if token in codec.vocabulary.controls]
    hidden = [
        each.text for each in controls if each.special and each.id not in codec.end_ids and each.text not in known
    ]
    tags = TAG.findall(f"{turn.reasoning}\n{turn.text}")
    return list(dict.fromkeys([*(tag for tag in tags if re.search(r"^<|^\[[A-Z_/]{4}", tag)), *hidden]))
