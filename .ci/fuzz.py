"""Fuzz every route in the gateway's OpenAPI document with schemathesis, before a fake model server. Needs uv.

It fails on a 5xx, on an error in the gateway's log, and if a POST route never got past its checks. Arguments go to
schemathesis, such as `--max-time 600 --seed 7`.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.chat_model import END, MARKERS, TEMPLATE, call, thought
from tests.support.fake_server import FakeServer, obedient_reply
from tests.support.gateway import entry, gateway_process
from tests.support.models import vocabulary_with, write_folder
from tokenweir.server.app import POST_ROUTES

SCHEMATHESIS = ["uv", "tool", "run", "--quiet", "schemathesis==4.32.5", "run"]
OPTIONS = ["--checks", "not_a_server_error", "--max-time", "240", "--seed", "1", "--request-timeout", "20"]
QUIET = ["--suppress-health-check", "all", "--warnings", "off"]
REPLY = thought("Hm 🤔") + "Hi.\n" + call("get_weather", city="Oslo")


def scores(body: dict) -> dict | None:
    return {"choices": [{"prompt_logprobs": [None] * len(body["prompt"])}]} if "prompt_logprobs" in body else None


def fuzz(folder: Path) -> tuple[int, list[dict]]:
    """Return the exit status of schemathesis, and the gateway's log."""
    markers = (*MARKERS, "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    model = write_folder(folder / "model", TEMPLATE, markers, END)
    with FakeServer("vllm", model, vocabulary_with(END, *markers), sees=True) as fake:
        fake.model = lambda asked: fake.encode(obedient_reply(asked, REPLY) + END)
        fake.per_event = 16
        fake.answers = {
            "/v1/embeddings": lambda _: {"data": []},
            "/v1/rerank": lambda _: {"results": []},
            "/v1/completions": scores,
        }
        config = {
            "server": {"log_format": "json"},
            "models": [entry(fake, aliases="*", strict_tools=True, image_placeholder="<|endoftext|>")],
        }
        (file := folder / "config.yaml").write_text(json.dumps(config))
        with gateway_process("--config", file) as gateway:
            command = [*SCHEMATHESIS, f"{gateway.url}/openapi.json", *OPTIONS, *QUIET, *sys.argv[1:]]
            status = subprocess.run(command, cwd=folder, check=False).returncode
            return status, [json.loads(line) for line in gateway.output().splitlines()]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        status, log = fuzz(Path(folder))
    asked = Counter(line["route"] for line in log if "route" in line)
    served = Counter(line["route"] for line in log if line.get("status") == 200)
    for route in POST_ROUTES:
        print(f"{route}: {served[route]} of {asked[route]} requests served")
    errors = Counter(line.get("traceback", line["message"]) for line in log if line["level"] == "error")
    for error, count in errors.items():
        print(f"\nIn the log, {count} times:\n{error}")
    return 1 if status or errors or not all(served[route] for route in POST_ROUTES) else 0


if __name__ == "__main__":
    raise SystemExit(main())
