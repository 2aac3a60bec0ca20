"""The response object and every event meet the Open Responses specification, but where OpenAI's SDKs differ from it."""

import json
from pathlib import Path

import jsonschema
import pytest

from tests.support.chat import data_of
from tests.support.chat_model import WEATHER, call, thought, write_chat_folder
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway

DOCUMENT = json.loads((Path(__file__).resolve().parents[2] / "shared/clients/open-responses.json").read_bytes())
ANSWERS = DOCUMENT["paths"]["/responses"]["post"]["responses"]["200"]["content"]
# The document allows only null there, and the SDKs only the schema itself.
DOCUMENT["components"]["schemas"]["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": "object"}
TOOLS = [{"type": "function", **WEATHER["function"]}]
REPLY = thought("Hm.") + "One moment.\n" + call("get_weather", city="Oslo")
SCHEMA = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}


def check(value, media_type):
    schema = ANSWERS[media_type]["schema"] | {"components": DOCUMENT["components"]}
    jsonschema.Draft202012Validator(schema).validate(value)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with (
        FakeServer("vllm", write_chat_folder(tmp_path_factory.mktemp("model"))) as fake,
        running_gateway(entry(fake), max_attempts=1) as client,
    ):
        yield fake, client


@pytest.mark.parametrize(
    ("reply", "fields", "faults"),
    [
        ("Hi.", {}, []),
        (REPLY, {"tools": TOOLS, "instructions": "Be brief.", "temperature": 0.5, "reasoning": {"effort": "low"}}, []),
        (REPLY, {"tools": TOOLS, "max_output_tokens": 25}, []),
        (
            call("get_weather", city="Oslo"),
            {"tools": TOOLS, "tool_choice": {"type": "function", "name": "get_weather"}},
            [],
        ),
        ("{}", {"text": {"format": SCHEMA}}, []),
        (REPLY, {}, [Fault("cut", 3)]),
    ],
)
def test_the_response_and_its_events_meet_the_specification(pair, reply, fields, faults):
    fake, client = pair
    fake.says(reply)
    check(client.post("/v1/responses", json={"input": "Hello", **fields}).json(), "application/json")
    fake.faults = list(faults)
    for event in data_of(client.post("/v1/responses", json={"input": "Hello", "stream": True, **fields}).content):
        check(event | {"type": event["type"].replace("reasoning_text", "reasoning")}, "text/event-stream")
