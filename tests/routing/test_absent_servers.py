"""Servers that are down, have never answered, or are not to be asked until a request needs them."""

import threading
import time

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway, wait_until


def test_an_alias_that_two_models_share_goes_to_the_one_that_is_up(chat_folder):
    with FakeServer("vllm", chat_folder) as one, FakeServer("vllm", chat_folder) as other:
        models = entry(one, name="one", aliases="gpt-*"), entry(other, name="other", aliases="gpt-*")
        with running_gateway(*models, health_interval=0.05) as client:

            def answered_by():
                return client.post(CHAT, json={"model": "gpt-5", "messages": HELLO}).json()["model"]

            assert answered_by() == "one"
            one.is_healthy = False
            wait_until(lambda: not client.metric("replica_healthy", model="one"))
            assert answered_by() == "other"


def test_a_replica_that_has_never_answered_is_reported_and_its_requests_are_counted(chat_folder):
    with FakeServer("vllm", chat_folder) as fake:
        fake.is_healthy = False
        with running_gateway(entry(fake, name="m")) as client:
            assert f'tokenweir_replica_healthy{{model="m",replica="{fake.url}"}} 0.0' in client.get("/metrics").text
            refusal(client, 503)
            assert client.metric("requests_total", model="m", status="503") == 1


def test_a_server_on_demand_is_never_polled_and_a_request_waits_for_it_to_start(chat_folder):
    with FakeServer("vllm", chat_folder) as fake:
        model = {"name": "m", "upstreams": [{"url": fake.url, "on_demand": True}]}
        with running_gateway(model, health_interval=0.05) as client:
            assert client.get("/ready").status_code == 200
            assert client.get("/v1/models").json()["data"][0]["id"] == "m"
            for _ in range(2):  # it has never run, and then it has been scaled to zero again
                fake.reset()
                fake.is_healthy = False
                time.sleep(0.3)
                assert fake.visits == []
                threading.Timer(0.3, setattr, (fake, "is_healthy", True)).start()
                assert ask(client).text == "Hi there."
