"""Running it for a team: reloading, named keys, traces and records."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import threading

import httpx
import pytest

from tests.support.chat import CHAT, ask, fold_stream, refusal
from tests.support.chat_model import END, HELLO, WEATHER, call, thought
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import COMMAND, entry, gateway_command, gateway_process, running_gateway, wait_until


def rewrite(client, *models, **settings):
    client.config_file.write_text(json.dumps({"models": models, "server": settings}, default=str))


def status_with(client, key, route="/v1/models"):
    return client.get(route, headers={"x-api-key": key}).status_code


def test_a_reload_under_200_streams_cuts_none(chat_folder):
    released = threading.Event()

    class Waiting(FakeServer):
        def events(self, asked, fault):
            for count, event in enumerate(super().events(asked, fault)):
                assert count < 2 or released.wait(60)
                yield event

    async def run(client, servers):
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(
            base_url=client.url, headers={"x-api-key": "old"}, limits=limits, timeout=60
        ) as many:
            bodies = ({"messages": HELLO, "stream": True, "prompt_cache_key": str(key)} for key in range(200))
            replies = asyncio.gather(*(many.post(CHAT, json=body) for body in bodies))
            await asyncio.to_thread(wait_until, lambda: sum(len(server.asked) for server in servers) == 200)
            rewrite(client, entry(*servers[1:]), api_keys=["new"])
            client.process.send_signal(signal.SIGHUP)
            client.headers["x-api-key"] = "new"
            await asyncio.to_thread(wait_until, lambda: status_with(client, "new") == 200)
            released.set()
            return await replies

    with (
        Waiting("vllm", chat_folder) as leaving,
        Waiting("vllm", chat_folder) as staying,
        Waiting("sglang", chat_folder) as coming,
        gateway_command(entry(leaving, staying), api_keys=["old"]) as client,
    ):
        replies = asyncio.run(run(client, [leaving, staying, coming]))
        assert [fold_stream(reply.content)[0].text for reply in replies] == ["Hi there."] * 200
        assert leaving.asked and client.metric("failovers_total") == 0
        assert (status_with(client, "old"), client.replicas().keys()) == (401, {staying.url, coming.url})
        assert client.output().count("vocabulary from") == 1  # the model was loaded once


def test_a_changed_file_is_taken_and_a_mistake_leaves_all_as_it_was(fake, tmp_path, caplog):
    (keys := tmp_path / "keys").write_text("one")
    with running_gateway(entry(fake), api_key_file=keys) as client:
        keys.write_text("two")
        wait_until(lambda: status_with(client, "two") == 200)
        client.headers["x-api-key"] = "two"
        mistakes = {
            "did you mean `max_streams`": {"api_key_file": keys, "max_stream": 1},
            "greater than 0": {"api_key_file": keys, "max_streams": 0},
        }
        for count, (cause, settings) in enumerate(mistakes.items(), 1):
            rewrite(client, entry(fake), **settings)
            wait_until(lambda count=count: client.metric("reloads_total", outcome="failed") == count)
            assert cause in caplog.text
            assert status_with(client, "one") == 401
        rewrite(client, entry(fake, aliases=["gpt-*"]), api_key_file=keys, port=1)
        wait_until(lambda: "only with a restart: port" in caplog.text)
        assert ask(client, model="gpt-5").text == "Hi there."


@pytest.mark.parametrize(("text", "status"), [("server: {max_streams: 5}", 0), ("server: {api_keys: ''}", 2)])
def test_check_validates_a_config(tmp_path, text, status):
    (file := tmp_path / "config.yaml").write_text(text)
    assert subprocess.run([COMMAND, "check", "--config", file], capture_output=True).returncode == status


def test_a_named_key_has_its_models_its_streams_and_its_name_in_the_counters(fake):
    keys = [
        {"name": "ci", "key": "secret", "models": ["small"], "max_streams": 1},
        {"name": "scraper", "key": "scrape", "only_metrics": True},
    ]
    with running_gateway(
        entry(fake, name="small"), entry(fake, name="large", aliases=["gpt-*"]), api_keys=keys
    ) as client:
        client.headers["x-api-key"] = "secret"
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["small"]
        assert [model["name"] for model in client.get("/inspector/status").json()["models"]] == ["small"]
        for route in (CHAT, "/tokenize", "/inspector/chat"):
            assert [refusal(client, 403, route=route, model=name)["code"] for name in ("large", "gpt-5")] == [
                "model_not_allowed"
            ] * 2
        ask(client)
        client.headers["x-api-key"] = "scrape"
        assert client.metric("generation_tokens_total", key="ci") == 4
        assert "secret" not in client.get("/metrics").text
        client.headers["x-api-key"] = "secret"
        assert refusal(client, 400, n=2)["param"] == "n"
        fake.faults = [Fault("stall", 1)]
        with client.stream("POST", CHAT, json={"messages": HELLO, "stream": True}):
            assert refusal(client, 429)["code"] == "too_many_streams"
        assert [status_with(client, "scrape", route) for route in ("/metrics", "/v1/models")] == [200, 403]


def test_a_collector_that_never_answers_holds_up_no_request_and_no_stop(fake):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        with gateway_process(
            "--upstream", fake.url, env=os.environ | variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        ) as client:
            assert [ask(client).text for _ in range(5)] == ["Hi there."] * 5
            client.process.terminate()
            assert client.process.wait(30) == 0


def records_in(file, count):
    wait_until(lambda: file.exists() and file.read_text().count("\n") == count)
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_record_is_what_the_server_got_and_sent_and_can_be_replayed(fake, chat_folder, tmp_path):
    file = tmp_path / "records.jsonl"
    fake.says(output := thought("Hm.") + call("get_weather", city="Oslo"))
    with running_gateway(entry(fake), records_file=file) as client:
        client.post(
            CHAT, json={"messages": HELLO, "tools": [WEATHER], "logprobs": True}, headers={"x-request-id": "mine"}
        )
        (record,) = records_in(file, 1)
        assert file.stat().st_mode & 0o077 == 0
        rotated = file.rename(tmp_path / "records.1")
        ask(client)
        records_in(file, 1)
    ids = fake.encode(output + END)
    expected = {
        "version": 2,
        "id": "mine",
        "prompt_ids": fake.asked[0].prompt,
        "output_ids": ids,
        "written": [],
        "exact": True,
    }
    assert {name: record[name] for name in expected} == expected
    assert record["logprobs"] == [-token / 1000 for token in ids]
    replayed = json.loads(subprocess.check_output([COMMAND, "parse", chat_folder, rotated]))
    assert replayed["tool_calls"][0]["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}


def test_only_faults_are_recorded_if_asked_and_a_lost_record_is_counted(fake, tmp_path):
    file = tmp_path / "folder" / "records.jsonl"
    with running_gateway(entry(fake), records_file=file, records="faults") as client:
        ask(client)
        fake.says(call("GetWeather", city="Oslo"))
        assert ask(client, tools=[WEATHER]).finish == "tool_calls"
        wait_until(lambda: client.metric("records_lost_total") == 1)
        file.parent.mkdir()
        ask(client, tools=[WEATHER])
        assert records_in(file, 1)[0]["slips"]


def test_recent_replies_are_bounded_and_shown_only_to_their_key_or_an_operator(fake, client):
    assert client.get("/inspector/recent").status_code == 404
    keys = ["a", "b", {"name": "ops", "key": "c", "operator": True}]
    with running_gateway(entry(fake), api_keys=keys, recent_replies=2) as keyed:
        for number, key in enumerate("aab"):
            keyed.post(CHAT, json={"messages": HELLO}, headers={"x-api-key": key, "x-request-id": str(number)})
        lists = [keyed.get("/inspector/recent", headers={"x-api-key": key}).json()["replies"] for key in "abc"]
        assert [[reply["id"] for reply in replies] for replies in lists] == [["1"], ["2"], ["2", "1"]]
    with running_gateway(entry(fake), recent_replies=2) as local:
        headers = [{}, {"x-forwarded-for": "192.0.2.1"}, {"host": "rebound.test"}]
        assert [local.get("/inspector/recent", headers=each).status_code for each in headers] == [200, 403, 403]


def test_to_empty_one_key_file_revokes_its_key(fake, tmp_path):
    (file := tmp_path / "keys").write_text("leaked")
    with running_gateway(entry(fake), api_keys=["other", {"name": "ci", "key_file": file}]) as client:
        assert status_with(client, "leaked") == 200
        file.write_text("# leaked")
        wait_until(lambda: status_with(client, "leaked") == 401)
