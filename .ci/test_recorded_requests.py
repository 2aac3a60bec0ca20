"""Every request that real clients were recorded sending is accepted, under three real templates."""

import json
from pathlib import Path

import pytest

from tests.support.fake_server import FakeServer, obedient_reply
from tests.support.gateway import entry, running_gateway
from tests.support.models import vocabulary_with, write_folder

SHARED = Path(__file__).resolve().parent.parent.parent / "shared"
INDEX = json.loads((SHARED / "formats/index.json").read_bytes())
REQUESTS = [json.loads(line) for line in (SHARED / "clients/requests.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Mistral-Small-3.2-24B-Instruct-2506", "openai-gpt-oss-120b"])
def test_recorded_requests_are_accepted_and_can_be_compacted(name, tmp_path):
    model = INDEX[name]
    end, markers = model["end_tokens"][0], model["added_tokens"]
    folder = write_folder(tmp_path, (SHARED / "formats" / model["file"]).read_text(encoding="utf-8"), markers, end)
    with (
        FakeServer("vllm", folder, vocabulary_with(end, *markers)) as fake,
        running_gateway(entry(fake, aliases=["*"])) as client,
    ):
        fake.model = lambda asked: fake.encode(obedient_reply(asked, "Fine.") + end)
        for request in REQUESTS:
            response = client.post(request["path"], json=request["body"])
            assert response.status_code == 200, (request["client"], response.text)
            assert b'"error":{' not in response.content, (request["client"], response.text)
            assert "x-tokenweir-ignored" not in response.headers, request["client"]
            if request["path"] == "/v1/responses":
                response = client.post("/v1/responses/compact", json=request["body"] | {"stream": False})
                assert response.status_code == 200, (request["client"], response.text)
