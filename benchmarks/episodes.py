"""The time and memory that `tokenweir episodes` takes for a generated file of records. It runs on Linux."""

import os
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Option

from tests.support.gateway import COMMAND

TURNS = 20


def conversation(number, step):
    """The records of a tool loop. Each turn adds `step` ids to the prompt, and a reply of a fifth as many."""
    vocabulary = range(150_000)
    ids = []
    continues = None
    for turn in range(TURNS):
        ids = ids + random.choices(vocabulary, k=step)
        output = random.choices(vocabulary, k=step // 5)
        name = f"{number}:{turn}"
        record = {"version": 2, "id": name, "name": name, "continues": continues, "episode": f"{number}:0"}
        record |= {"time": turn, "prompt_ids": ids, "output_ids": output, "written": [], "exact": True}
        yield record | {"logprobs": [-random.random() for _ in output]}
        ids = ids + output
        continues = name


def main(
    megabytes: Annotated[int, Option(help="The size of the file.")] = 400,
    step: Annotated[int, Option(help="The ids that each turn adds to its prompt.")] = 1000,
):
    """Write the file, run the command on it, and print what that took."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "records.jsonl")
        conversations = 0
        with file.open("wb") as stream:
            while stream.tell() < megabytes * 1e6:
                stream.write(msgspec.json.Encoder().encode_lines(conversation(conversations, step)))
                conversations += 1
        process = subprocess.Popen([COMMAND, "episodes", file], stdout=subprocess.PIPE)
        samples = sum(1 for _ in process.stdout)
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    assert samples == conversations
    print(f"{megabytes} MB, {conversations * TURNS} records, {samples} samples:", end=" ")
    print(f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB of memory at most")


if __name__ == "__main__":
    typer.run(main)
