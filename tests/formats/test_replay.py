"""The replay of published output: what it takes from a repository, and what it counts as written."""

import json
import subprocess

import pytest

from benchmarks.replay import as_written, download

ROWS = {
    "result/org_Llama-3.1-8B-Instruct-FC/BFCL_v3_simple_result.json": [
        {"id": "simple_0", "result": "even"},
        {"id": "simple_1", "result": "odd"},
    ],
    "result/org_Llama-3.1-8B-Instruct-FC/BFCL_v3_irrelevance_result.json": [{"id": "irrelevance_0", "result": "no"}],
    "result/org_Qwen3-8B-FC/BFCL_v3_live_parallel_result.json": [
        {"id": "live_parallel_2-1-1", "result": "So.", "reasoning_content": "Hm."}
    ],
}


def test_the_even_replies_are_fetched_as_the_models_wrote_them(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    for path, rows in ROWS.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    git("init")
    git("add", ".")
    git("commit", "--message=Results")

    outputs = download(str(tmp_path), git("rev-parse", "HEAD"))

    assert outputs["Llama-3.1-8B-Instruct"] == {"simple_python_0": "even"}
    assert outputs["Qwen3-8B"] == {"live_parallel_2-1-1": "<think>\nHm.\n</think>\n\nSo."}


@pytest.mark.parametrize(("joiner", "count"), [("; ", 2), (", ", 0)])
def test_nothing_is_repaired_in_a_reply_as_written(joiner, count):
    call = '{"name": "f", "parameters": {"n": "1"}}'
    assert as_written(call + joiner + call) == [("f", {"n": "1"})] * count
