"""Tool loops in every built-in format: each prompt starts with the last one and its reply's own ids."""

import asyncio
import json
import random
from dataclasses import replace

import pytest

from tests.formats.families import jinja
from tests.formats.test_slips import OUTPUTS, TOOLS
from tests.support.offline import STOP, codec_for
from tokenweir.api.chat.encoder import chat_message
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.wire import validate
from tokenweir.codec import Codec
from tokenweir.config import ModelConfig, ServerConfig
from tokenweir.decoding.format import written
from tokenweir.formats.definitions import builtin_formats, read_format
from tokenweir.generation.choices import Generation
from tokenweir.generation.job import render_job
from tokenweir.memory.opening import open_store
from tokenweir.memory.turns import Memory, Recall, remember
from tokenweir.model.template import ChatTemplate
from tokenweir.records import lineages_of
from tokenweir.routing.replicas import Pool, ServedModel
from tokenweir.upstream.interface import Batch

SETTINGS = ServerConfig(store_timeout=10)


def pool_for(name):
    """Its template keeps all reasoning, and knows nothing of tools: the gateway writes past calls in the format."""
    markers = read_format(name).reasoning
    thought = jinja(f"{written(markers.open)}$THOUGHT{written(markers.close)}") if markers else ""
    template = (
        "{% for message in messages %}{{ message.role }}:\n"
        f"{{% if message.reasoning_content %}}{thought}{{% endif %}}{{{{ message.content }}}}{STOP}{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    codec = Codec(replace(codec_for(name).files, template=ChatTemplate(template, {})), name)
    return Pool(ServedModel("m", ModelConfig(tokenizer="m"), []), codec)


def odd_ids(text, vocabulary, seeded):
    """With other spaces in its JSON, and some tokens cut into bytes."""
    text = text.replace('"days": 3', seeded.choice(['"days":3', '"days" :  3']))
    ids = vocabulary.tokenizer.encode(text + STOP)
    return [
        part
        for token in ids
        for part in (
            [token] if token in vocabulary.controls or seeded.random() < 0.5 else vocabulary.token_bytes[token]
        )
    ]


async def take_turn(pool, memory, messages, ids):
    """The prompt, and the reply as a client gets it."""
    request = validate(
        {"messages": messages, "tools": [{"function": tool} for tool in TOOLS]}, ChatRequest
    ).generation()
    recall = Recall(memory, pool, request, request.conversation)
    request = recall.restored(await recall.fetch())
    generation = Generation(render_job(pool, request, SETTINGS))
    reply = generation.drivers[0].reply
    assert reply.advance(reply.advance().take(Batch(ids, finish="stop"))) is None
    reply.output.take_step()
    result = generation.result()
    await remember(memory.store, recall.entries(result, lineages_of(result, "a")), b"")
    return list(result.job.prompts[0].ids), chat_message(result.replies[0].turn)


@pytest.mark.parametrize("keeps_reasoning", [True, False])
@pytest.mark.parametrize("name", [name for name in builtin_formats() if OUTPUTS[name][1]])
def test_each_prompt_is_a_prefix_of_the_next(name, keeps_reasoning):
    async def play(pool, seeded):
        memory, messages, known = Memory(open_store(SETTINGS)), [{"role": "user", "content": "Tides?"}], []
        prose, call = OUTPUTS[name]
        for output in seeded.choices([prose + call, call, prose], k=8):
            ids = odd_ids(output, pool.codec.vocabulary, seeded)
            prompt, message = await take_turn(pool, memory, messages, ids)
            spell = pool.codec.vocabulary.spell
            assert (spell(prompt[: len(known)]), prompt[: len(known)]) == (spell(known), known)
            known = prompt + ids
            if not keeps_reasoning:
                message.pop("reasoning_content", None)
            calls = message.get("tool_calls", ())
            for made in calls:
                made["function"]["arguments"] = json.dumps(json.loads(made["function"]["arguments"]))
            results = [{"role": "tool", "tool_call_id": made["id"], "content": "Low."} for made in calls]
            messages += [message, *(results or [{"role": "user", "content": "More."}])]
        await memory.store.close()

    asyncio.run(play(pool_for(name), random.Random(name)))
