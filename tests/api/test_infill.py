"""`/infill`, as llama.vim uses it."""

import pytest

from tests.support.chat import data_of
from tests.support.chat_model import END, TEMPLATE
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway
from tests.support.models import vocabulary_with, write_folder

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
CONTEXT = 256


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("coder"), TEMPLATE, MARKERS, END)
    with (
        FakeServer("vllm", folder, vocabulary_with(END, *MARKERS), context=CONTEXT) as fake,
        running_gateway(entry(fake)) as client,
    ):
        yield fake, client


@pytest.fixture
def infill(client):
    def post(**fields):
        response = client.post("/infill", json={"input_prefix": "def f():\n", "input_suffix": "\n", **fields})
        assert response.status_code == 200, response.text
        return data_of(response.content) if fields.get("stream") else response.json()

    return post


def test_the_prompt_is_laid_out_as_llama_server_does_it(fake, infill):
    infill(prompt="    re", input_extra=[{"filename": "a.py", "text": "A = 1\n"}])
    assert fake.last_prompt == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n    re<|fim_suffix|>\n<|fim_middle|>"
    )


@pytest.mark.parametrize("per_event", [1, 100])
def test_a_suggestion_ends_where_its_block_does(fake, infill, per_event):
    fake.says("a = 1\n\n    b = 2\ndef g():\n    pass")
    fake.per_event = per_event
    answer = infill(n_indent=4)
    assert answer["content"] == "a = 1\n\n    b = 2\n"
    assert answer["stop_type"] == "limit"
    assert "".join(piece["content"] for piece in infill(n_indent=4, stream=True)) == answer["content"]


def test_a_suggestion_that_is_late_ends_with_its_line(fake, infill):
    fake.says("a = 1 + 2\nb = 2\nc = 3")
    fake.pause = 0.005
    assert infill(t_max_predict_ms=1)["content"] == "a = 1 + 2\n"
    assert infill(t_max_predict_ms=60_000)["content"] == "a = 1 + 2\nb = 2\nc = 3"


def test_the_oldest_files_give_way(fake, infill):
    files = [{"filename": f"{number}.py", "text": "x = 1\n" * 10} for number in range(16)]
    answer = infill(input_extra=files, n_predict=64)
    assert answer["truncated"] is True
    assert CONTEXT - 64 - 60 < len(fake.asked[0].prompt) <= CONTEXT - 64
    assert "<|file_sep|>15.py" in fake.last_prompt
    assert "<|file_sep|>0.py" not in fake.last_prompt


def test_the_text_nearest_the_cursor_stays(fake, infill):
    infill(input_prefix="far " * 5000 + "before", input_suffix="after" + " far" * 5000, n_predict=32)
    assert len(fake.asked[0].prompt) <= CONTEXT - 32
    assert "far before<|fim_suffix|>after far" in fake.last_prompt


def test_several_suggestions_come_as_a_list_with_timings(fake, infill):
    fake.says("pass")
    answers = infill(n_cmpl=2)
    assert [answer["content"] for answer in answers] == ["pass", "pass"]
    assert answers[0]["truncated"] is False
    assert answers[0]["timings"]["predicted_per_second"] > 0
