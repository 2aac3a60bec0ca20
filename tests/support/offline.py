"""A reply with no gateway around it and no socket: the test plays the driver, and a function plays the model."""

import json
from dataclasses import dataclass, field
from functools import cache

from tests.formats.reading import reader
from tests.formats.vocabularies import small_vocabulary
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.wire import validate
from tokenweir.codec import Codec
from tokenweir.config import ModelConfig, ServerConfig
from tokenweir.decoding.events import Turn, fold
from tokenweir.generation.choices import new_reply
from tokenweir.generation.job import Job, render_job
from tokenweir.generation.moves import ConstraintRejected
from tokenweir.generation.reply import Encode, Reply
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.routing.failover import Lost
from tokenweir.routing.replicas import Pool, ServedModel
from tokenweir.upstream.interface import Batch

STOP = "<|stop|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|stop|>{% endfor %}assistant:\n"
LOSE, REJECT = object(), object()  # in a model's answer, after its ids: the replica dies, or refuses the constraint


@cache
def codec_for(format):
    markers = [control.text for control in reader(format).grammar.vocabulary.controls.values()]
    vocabulary = small_vocabulary(*markers, STOP)
    end_ids = frozenset({vocabulary.controls_by_text[STOP].id})
    return Codec(ModelFiles(vocabulary, ChatTemplate(TEMPLATE, {}), end_ids, context_length=100_000), format)


@dataclass
class Played:
    turn: Turn = None
    finish: str = ""
    ids: list = field(default_factory=list)
    legs: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    mends: list = field(default_factory=list)
    job: Job = None
    reply: Reply = None

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.turn.calls]


def play(format, model, per_batch=1, settings=None, **fields):
    """`model` is given a leg and the reply's text in its prompt. It returns a text, or a list of text and faults."""
    codec, played = codec_for(format), Played()
    body = {"messages": [{"role": "user", "content": "Go."}], "return_token_ids": True, **fields}
    request = validate(body, ChatRequest).generation()
    pool = Pool(ServedModel("m", ModelConfig(tokenizer="m", **settings or {}), []), codec)
    played.job = render_job(pool, request, ServerConfig())
    reply = played.reply = new_reply(played.job, 0)
    start = len(played.job.prompts[0].ids)
    wanted = reply.advance()
    while wanted is not None:
        if isinstance(wanted, Encode):
            wanted = reply.advance(wanted.ids())
            continue
        played.legs.append(wanted.leg)
        assert len(played.legs) < 400, "the reply has no end"
        answer = model(wanted.leg, codec.vocabulary.spell(wanted.leg.prompt[start:]))
        wanted = reply.advance(_feed(reply, wanted, answer, codec, per_batch, played.steps))
    played.steps.append(reply.output.take_step())
    played.turn = fold(event for step in played.steps for event in step.events)
    played.ids = [token for step in played.steps for token in step.ids]
    played.finish, played.mends = reply.outcome.finish_reason, reply.output.provenance.mends
    return played


def _feed(reply, reader, answer, codec, per_batch, steps):
    leg = reader.leg
    text, fault = (answer, None) if isinstance(answer, str) else answer
    if fault is REJECT:
        return ConstraintRejected("no")
    ids = codec.vocabulary.tokenizer.encode(text + ("" if fault else STOP))
    finish = "length" if len(ids) > leg.max_tokens else None if fault else "stop"
    ids = ids[: leg.max_tokens]
    for at in range(0, len(ids), per_batch):
        if end := reader.take(Batch(ids[at : at + per_batch], finish=finish if at + per_batch >= len(ids) else None)):
            return end
        steps.append(reply.output.take_step())
    return Lost("it died")
