"""Records become samples, in which every sampled id is trained on once."""

import codecs
import gzip
import json
import os
import pty
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress, count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support.chat_model import END, HELLO, MARKERS, TEMPLATE, call, thought
from tests.support.fake_wires import logprob_of
from tests.support.gateway import COMMAND, entry
from tests.support.models import write_folder
from tests.support.recording import after_reply, recording_gateway, user
from tokenweir import TokenweirError, read_episodes
from tokenweir.cli import app

# Like many reasoning models' templates, this one keeps only the thoughts since the user last spoke.
FORGETFUL_TEMPLATE = TEMPLATE.replace(
    "if message.reasoning_content %}",
    "if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') | list %}",
)
RECORDS_OF_VERSION_1 = Path(__file__).with_name("records-0.2.0.jsonl")


def record(name, prompt, output, parent=None, **fields):
    """Its logprobs follow from its ids."""
    made = {"version": 2, "id": name, "name": name, "continues": None, "episode": name, "time": 0, "exact": True}
    made |= {"prompt_ids": prompt, "output_ids": output, "written": [], "logprobs": list(map(logprob_of, output))}
    if parent:
        made |= {"continues": parent["name"], "episode": parent["episode"], "time": parent["time"] + 1}
    return made | fields


def lines(*records):
    return b"".join(json.dumps(each).encode() + b"\n" for each in records)


def run(*arguments, given=None):
    ended = CliRunner().invoke(app, ["episodes", *map(str, arguments)], input=given, catch_exceptions=False)
    ended.samples = [json.loads(line) for line in ended.stdout.splitlines()]
    return ended


def samples_of(*records):
    return run(given=lines(*records)).samples


def column(samples, field):
    return [sample[field] for sample in samples]


def trained(sample):
    return list(compress(sample["ids"], sample["mask"]))


A = record("a", [1, 2], [3, 9])
B = record("b", [1, 2, 3, 9, 4], [5, 6, 9], A)
C = record("c", [1, 2, 3, 9, 4, 5, 6, 9, 7], [8, 9], B)


def test_a_conversation_is_one_sample_with_what_the_gateway_wrote_masked():
    first = A | {"response_id": "r1", "session": "s", "model": "m", "weight_versions": ["v1"]}
    second = B | {"response_id": "r2", "session": "s", "model": "m", "weight_versions": ["v1", "v2"]}
    (sample,) = samples_of(first, second | {"written": [1], "finish_reason": "stop"})
    assert sample == {
        "episode": "a",
        "session": "s",
        "model": "m",
        "request_ids": ["a", "b"],
        "response_ids": ["r1", "r2"],
        "weight_versions": ["v1", "v2"],
        "finish_reason": "stop",
        "ids": [1, 2, 3, 9, 4, 5, 6, 9],
        "mask": [0, 0, 1, 1, 0, 1, 0, 1],
        "logprobs": [0, 0, -0.003, -0.009, 0, -0.005, 0, -0.009],
    }


def test_a_branch_does_not_train_on_its_trunk_again():
    samples = samples_of(A, B, record("other", [1, 2, 3, 9, 7], [8, 9], A))
    assert column(samples, "episode") == ["a", "a"]
    assert column(samples, "mask") == [[0, 0, 1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1]]
    assert "session" not in samples[0]


def test_an_end_id_that_the_template_writes_differently_is_still_trained_on():
    samples = samples_of(A | {"output_ids": [3, 99]}, B)
    assert list(map(trained, samples)) == [[3, 99], [5, 6, 9]]


def test_an_end_id_that_only_the_template_wrote_is_masked():
    (sample,) = samples_of(record("a", [1, 2], [3], finish_reason="length"), B)
    assert sample["mask"] == [0, 0, 1, 0, 0, 1, 1, 1]


def test_an_inexact_record_is_left_out_and_counted():
    ended = run(given=lines(A, B | {"exact": False}, C))
    assert list(map(trained, ended.samples)) == [[3, 9], [8, 9]]
    assert column(ended.samples, "episode") == ["a", "a"]
    assert ended.stderr == "tokenweir: inexact records left out: 1\n"


def test_a_reply_with_no_sampled_id_gives_no_sample():
    ended = run(given=lines(record("a", [1], [])))
    assert ended.samples == []
    assert "no sampled id left out: 1" in ended.stderr


@pytest.mark.parametrize("change", [{"model": "fallback"}, {"logprobs": None}, {"session": "other"}])
def test_a_sample_mixes_no_models_or_sessions_and_has_all_its_logprobs_or_none(change):
    assert column(samples_of(A, B | change), "request_ids") == [["a"], ["b"]]


@pytest.mark.parametrize("logprobs", [[-1, -9999], [-1, None], [-1]])
def test_a_logprob_that_the_server_did_not_tell_is_not_made_up(logprobs):
    ended = run(given=lines(A | {"logprobs": logprobs}))
    assert column(ended.samples, "logprobs") == [None]
    assert "kept without logprobs, because theirs have gaps: 1" in ended.stderr


@given(st.randoms(use_true_random=True))
def test_every_sampled_id_is_trained_on_once_in_any_forest(tmp_path_factory, chance):
    fresh = count(1)  # no two ids are the same, so each shows where it came from
    records = []
    for number in range(chance.randint(1, 15)):
        parent = chance.choice([None, *records, *records[-1:] * 5])
        prompt = []
        if parent:
            prompt = parent["prompt_ids"] + parent["output_ids"]
            if chance.random() < 0.2:
                del prompt[chance.randrange(len(prompt))]
        output = [next(fresh) for _ in range(3)]
        fields = {"written": chance.sample(range(3), chance.randint(0, 3)), "exact": chance.random() < 0.8}
        records.append(record(f"r{number}", [*prompt, next(fresh)], output, parent, time=chance.random(), **fields))
    kept = [each for each in records if chance.random() < 0.9]
    given_records = kept + kept[:2]
    chance.shuffle(given_records)
    files = [tmp_path_factory.getbasetemp() / name for name in ("one.jsonl", "two.jsonl")]
    files[0].write_bytes(lines(*given_records[::2]))
    files[1].write_bytes(lines(*given_records[1::2]))

    expected = [
        (each["episode"], each["prompt_ids"] + each["output_ids"][: position + 1], logprob_of(token))
        for each in kept
        for position, token in enumerate(each["output_ids"])
        if each["exact"] and position not in each["written"]
    ]
    found = [
        (sample.episode, sample.ids[: position + 1], sample.logprobs[position])
        for sample in read_episodes(*files, report=lambda _: None)
        for position in compress(count(), sample.mask)
    ]
    assert sorted(found) == sorted(expected)


def test_files_may_overlap_and_come_in_any_order(tmp_path):
    (tmp_path / "new.jsonl").write_bytes(lines(C, B))
    (tmp_path / "old.jsonl.gz").write_bytes(gzip.compress(lines(B)))
    ended = run(tmp_path / "new.jsonl", tmp_path / "old.jsonl.gz", "-", given=lines(A | {"time": 99}))
    assert column(ended.samples, "request_ids") == [["a", "b", "c"]]
    assert "repeated records left out: 1" in ended.stderr


def test_the_samples_of_an_episode_come_together():
    samples = samples_of(A, record("x", [7], [8], time=1), C)
    assert column(samples, "episode") == ["a", "a", "x"]


def test_of_two_identical_replies_the_one_that_is_named_is_continued():
    twin = record("twin", [1, 2], [3, 9], time=0.5)
    samples = samples_of(A, twin, record("b", B["prompt_ids"], [5], twin))
    assert column(samples, "request_ids") == [["a"], ["twin", "b"]]


def test_a_session_tells_identical_replies_apart():
    twin = record("twin", [1, 2], [3, 9], time=0.5, session="two")
    samples = samples_of(A | {"session": "one"}, twin, B | {"session": "two"})
    assert column(samples, "request_ids") == [["a"], ["twin", "b"]]


def test_records_of_version_1_are_joined_by_their_ids():
    """The file has two rollouts of one call and its result, made by release 0.2.0. All share one request id."""
    old = [json.loads(line) for line in RECORDS_OF_VERSION_1.read_text().splitlines()]
    samples = run(RECORDS_OF_VERSION_1).samples
    assert len(set(column(samples, "episode"))) == 2
    assert list(map(trained, samples)) == [old[at]["output_ids"] + old[at + 2]["output_ids"] for at in (0, 1)]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + lines(A, B).replace(b"\n", b"\r\n"),
        b"\n" + lines(A) + b" \n" + lines(B).strip(),
        lines(A, B) + b"\0" * 99,
    ],
)
def test_a_file_may_have_been_through_an_editor_or_a_power_cut(saved):
    ended = run(given=saved)
    assert column(ended.samples, "request_ids") == [["a", "b"]]
    assert ended.stderr == ""


def test_a_last_line_may_be_cut_anywhere():
    last = RECORDS_OF_VERSION_1.read_bytes().splitlines()[-1]
    last = last.replace(b'"choice"', '"note":["Łódź \\u0001",-1.5e-7,true,null],"choice"'.encode())
    for length in [*range(1, 90), *random.Random(0).sample(range(90, len(last)), 30)]:
        ended = run(given=lines(A, B) + last[:length])
        assert ended.stderr.startswith("tokenweir: standard input, line 3 was cut or damaged, so a record is left out")
        assert column(ended.samples, "request_ids") == [["a", "b"]]
        assert ended.exit_code == 0


@pytest.mark.parametrize("length", [1, 2, 50])
def test_a_record_that_was_appended_to_a_cut_one_is_read(length):
    ended = run(given=lines(A) + lines(C)[:length] + lines(B))
    assert column(ended.samples, "request_ids") == [["a", "b"]]
    assert "line 2 was cut" in ended.stderr


def test_files_may_be_joined_with_no_newline_between_them():
    ended = run(given=lines(A).strip() + lines(B))
    assert column(ended.samples, "request_ids") == [["a", "b"]]
    assert ended.stderr == ""


def test_a_compressed_file_may_be_cut(tmp_path, caplog):
    (file := tmp_path / "records.gz").write_bytes(gzip.compress(lines(A, B, C), compresslevel=0)[:-40])
    assert [sample.request_ids for sample in read_episodes(file)] == [["a", "b"]]
    assert "records.gz was cut" in caplog.text


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lines(A) + b"INFO ready\n", "line 2 is not a record"),
        (lines({"episode": "a", "ids": []}), "line 1 is not a record"),
        (lines(A | {"output_ids": [-1]}), "output_ids"),
        (lines(A).decode().encode("utf-16"), "UTF-8"),
        (lines(A, B | {"version": 3}), "needs a newer tokenweir"),
        (lines({"version": 3, "id": []}), "needs a newer tokenweir"),
        (lines(A | {"continues": "b"}, B), "in a circle"),
    ],
)
def test_what_is_no_record_is_an_error_that_names_the_cause(saved, cause):
    ended = run(given=saved)
    assert ended.exit_code == 2
    assert cause in ended.stderr
    assert ended.stdout == ""


def test_a_missing_file_is_named():
    with pytest.raises(TokenweirError, match=r"absent\.jsonl cannot be read: No such file"):
        list(read_episodes("absent.jsonl"))


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("long") / "records.jsonl"
    file.write_bytes(lines(*(record(f"r{number}", [1000 + number] * 2000, [1]) for number in range(300))))
    return file


def test_records_are_not_kept_in_memory(long_file):
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_episodes(long_file)) == 300
        assert tracemalloc.get_traced_memory()[1] < long_file.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_a_closed_pipe_ends_the_command_quietly(long_file):
    with subprocess.Popen([COMMAND, "episodes", long_file], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["episode"] == "r0"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a pseudo-terminal to its end")
def test_a_terminal_gets_a_progress_bar_and_the_samples_do_not(long_file, tmp_path):
    ours, theirs = pty.openpty()
    with (tmp_path / "samples").open("wb") as samples:
        environment = os.environ | {"TERM": "xterm"}
        process = subprocess.Popen([COMMAND, "episodes", long_file], stdout=samples, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        for line in terminal:
            shown += line
    assert process.wait() == 0
    assert b"Reading records" in shown
    assert b"100%" in shown
    assert len([json.loads(line) for line in (tmp_path / "samples").read_text().splitlines()]) == 300


@pytest.fixture(scope="module")
def forgetful_folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("forgetful"), FORGETFUL_TEMPLATE, MARKERS, END)


@pytest.fixture
def recording(fake, forgetful_folder, tmp_path):
    model = entry(fake, tokenizer=forgetful_folder)
    with recording_gateway(tmp_path / "records.jsonl", model, record_logprobs=True, read_ahead=False) as client:
        yield client


def test_eight_parallel_rollouts_of_one_prompt_are_eight_episodes(fake, recording):
    """They all say the very same, so only the gateway's memory can tell them apart."""
    turns = [
        thought("First Oslo.") + call("get_weather", city="Oslo"),
        thought("Then Bergen.") + call("get_weather", city="Bergen"),
        thought("Both are wet.") + "It rains.",
        thought("Of course.") + "Take a coat.",
    ]
    fake.model = lambda asked: fake.encode(turns[fake.vocabulary.spell(asked.prompt).count("assistant\n") - 1] + END)

    def roll_out(number):
        messages = HELLO
        for step in range(4):
            if step == 3:
                messages = [*messages, user("A coat?")]
            messages = after_reply(recording, messages, {"x-request-id": f"{number}.{step}"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(roll_out, range(8)))
    recording.records(32)
    samples = run(recording.records_file).samples
    assert len(samples) == 16
    assert len(set(column(samples, "episode"))) == 8
    for loop, follow_up in zip(samples[::2], samples[1::2], strict=True):
        number = loop["request_ids"][0][0]
        assert loop["episode"] == follow_up["episode"]
        assert loop["request_ids"] == [f"{number}.0", f"{number}.1", f"{number}.2"]
        assert follow_up["request_ids"] == [f"{number}.3"]
        assert trained(loop) == fake.encode(END.join(turns[:3]) + END)
        assert trained(follow_up) == fake.encode(turns[3] + END)
        assert list(compress(loop["logprobs"], loop["mask"])) == list(map(logprob_of, trained(loop)))


def test_rollouts_that_open_with_the_same_words_stay_apart(fake, recording):
    """The second batch finds in memory a turn of the first, whose file has been moved away."""
    for _ in range(2):
        recording.records_file.unlink(missing_ok=True)
        histories = [after_reply(recording, HELLO) for _ in range(3)]
        for number, messages in enumerate(histories):
            after_reply(recording, [*messages, user(f"Task {number}.")])
        recording.records(6)
        samples = run(recording.records_file).samples
        assert len(set(column(samples, "episode"))) == 3
        assert list(map(trained, samples)) == [fake.encode("Hi there." + END) * 2] * 3
