"""Whether real coding agents get through a session that outgrows the context. The exit status is 0 if they all do.

Each agent on the PATH is started by `tokenweir launch`, in an empty home folder, before a real gateway and a scripted
model. The model has it read one file after another, until the files have filled the context twice over.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.chat_model import END, REPLY_HEADER, call, chat_vocabulary, write_chat_folder
from tests.support.fake_server import FakeServer
from tests.support.fake_wires import Asked
from tests.support.gateway import COMMAND, entry, gateway_command

MODEL = "scripted/reader"
KEY = "key-of-the-benchmark"
TASK = "Read the notes, one file after another."
LAST_WORDS = "All the notes are read."
GENERATING_ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
WORDS = ("the", "river", "runs", "over", "a", "low", "wall", "and", "slows", "down", "before", "it", "falls")
WORDS_PER_LINE = 20

# Each file ends with a bookmark, and a summary repeats the newest one. The model takes its place from the prompt, so a
# result or a summary that does not reach it has it read a file again.
BOOKMARK = re.compile(r"Files read so far: (\d+)\.")
ASKS_FOR_SUMMARY = re.compile(r"\b(create|provide|write) [\w ]{0,30}summary", re.IGNORECASE)


@dataclass(frozen=True)
class SetUp:
    """One way to run an agent without a terminal."""

    agent: str
    arguments: tuple[str, ...]
    is_built_in_provider: bool = False  # Codex takes the gateway for OpenAI, and has it do the compacting


# Codex's sandbox cannot start in every container, and the script runs nothing but `cat`.
CODEX_ARGUMENTS = ("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK)
SET_UPS = {
    "claude": SetUp("claude", ("--print", TASK)),
    "codex": SetUp("codex", CODEX_ARGUMENTS),
    "opencode": SetUp("opencode", ("run", TASK)),
    "codex-openai": SetUp("codex", CODEX_ARGUMENTS, is_built_in_provider=True),
}


class Reader:
    """The scripted model."""

    def __init__(self, server: FakeServer, agent: str, files: list[Path]) -> None:
        self._server, self._agent, self._files = server, agent, files
        self.reads: list[int] = []  # the number of each file that it asked for
        self.prompt_lengths: list[int] = []  # of the requests that it answered so
        self.summaries = 0

    def __call__(self, asked: Asked) -> list[int]:
        return self._server.rest_of(self._server.encode(self._reply(asked) + END), asked)

    def _reply(self, asked: Asked) -> str:
        prompt = self._server.vocabulary.spell(asked.prompt)
        done = max(map(int, BOOKMARK.findall(prompt)), default=0)
        has_tools = prompt.startswith("<|turn|>system\nTools:")
        last_message = prompt.rpartition(REPLY_HEADER)[0].rpartition("<|turn|>")[2]
        if self.reads and (not has_tools or ASKS_FOR_SUMMARY.search(last_message)):
            self.summaries += 1
            return f"<summary>The task: {TASK} Files read so far: {self.reads[-1] + 1}.</summary>"
        if not has_tools:
            return "Reading notes"  # a title
        if done == len(self._files):
            return LAST_WORDS
        if self.reads.count(done) > 1:
            return "I have lost my place."
        self.reads.append(done)
        self.prompt_lengths.append(len(asked.prompt))
        return self._read_call(self._files[done])

    def _read_call(self, file: Path) -> str:
        if self._agent == "claude":
            return call("Read", file_path=str(file))
        if self._agent == "opencode":
            return call("read", filePath=str(file))
        return call("exec_command", cmd=f"cat {file.name}", login=False)


def write_notes(folder: Path, total_tokens: int, file_tokens: int) -> list[Path]:
    dice, files, tokens = random.Random(1), [], 0
    while tokens < total_tokens:
        lines = [" ".join(dice.choices(WORDS, k=WORDS_PER_LINE)) for _ in range(file_tokens // WORDS_PER_LINE)]
        text = "\n".join([*lines, f"Files read so far: {len(files) + 1}.\n"])
        files.append(folder / f"notes-{len(files) + 1}.txt")
        files[-1].write_text(text)
        tokens += len(chat_vocabulary().tokenizer.encode(text))
    return files


def command_for(set_up: SetUp, url: str, context: int) -> list[str]:
    if not set_up.is_built_in_provider:
        return [COMMAND, "launch", set_up.agent, "--url", url, "--", *set_up.arguments]
    config = {
        "openai_base_url": f"{url}/v1",
        "model": MODEL,
        "model_context_window": context,
        "model_auto_compact_token_limit": context * 3 // 4,
        "web_search": "disabled",
    }
    return ["codex", *(f"--config={name}={json.dumps(value)}" for name, value in config.items()), *set_up.arguments]


def run(name: str, folder: Path, options: argparse.Namespace) -> bool:
    """Run one session, and print how it went."""
    set_up, home, project = SET_UPS[name], folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    files = write_notes(project, 2 * options.context, options.file_tokens)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TOKENWEIR_API_KEY": KEY}
    if set_up.is_built_in_provider:
        environment["CODEX_API_KEY"] = KEY
    version = subprocess.check_output(
        [set_up.agent, "--version"], env=environment, stderr=subprocess.DEVNULL, text=True
    )
    with FakeServer("vllm", write_chat_folder(folder / "model"), name=MODEL, context=options.context) as server:
        server.model = reader = Reader(server, set_up.agent, files)
        with gateway_command(entry(server), log_format="json", api_keys=[KEY]) as gateway:
            command = command_for(set_up, gateway.url, options.context)
            output, status = run_agent(command, project, environment, options.time_limit)
            log = [json.loads(line) for line in gateway.output().splitlines() if line.startswith("{")]
    requests = [line for line in log if line.get("route", "").startswith(GENERATING_ROUTES)]
    refused = [line for line in requests if line["status"] != 200 or line.get("error")]
    checks = {
        "the agent finished": status == 0 and LAST_WORDS in output,
        "each file was read once": reader.reads == list(range(len(files))),
        "no request was refused": bool(requests) and not refused,
    }
    print(f"{name}: {version.strip()}")
    print(f"        {len(requests)} requests, {len(reader.reads)} files read, {reader.summaries} compactions")
    if reader.prompt_lengths:
        longest = max(len(asked.prompt) for asked in server.asked)
        print(f"        first prompt {reader.prompt_lengths[0]:,} tokens, longest {longest:,}")
    for ignored, count in Counter(str(line["ignored"]) for line in requests if line.get("ignored")).items():
        print(f"        ignored in {count} requests: {ignored}")
    for check, has_passed in checks.items():
        print(f"{'ok' if has_passed else 'FAILED':<8}{check}", flush=True)
    if not all(checks.values()):
        print(*refused[:3], output[-1000:], sep="\n")
    return all(checks.values())


def run_agent(command: list[str], folder: Path, environment: dict[str, str], seconds: int) -> tuple[str, int | None]:
    """Its output and its exit status, which is None if time ran out."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **streams) as agent:
        try:
            return agent.communicate(timeout=seconds)[0], agent.returncode
        except subprocess.TimeoutExpired:
            agent.terminate()  # not killed, since Codex's wrapper has to pass it on
            return agent.communicate()[0], None


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.agents", description=__doc__)
    parser.add_argument("--only", action="append", choices=SET_UPS, help="run this set-up; it can be repeated")
    parser.add_argument("--context", type=int, default=32_768, help="the model's, in tokens (%(default)s)")
    parser.add_argument("--file-tokens", type=int, default=2000, help="about the size of each file (%(default)s)")
    parser.add_argument("--time-limit", type=int, default=300, help="for each session, in seconds (%(default)s)")
    options = parser.parse_args()
    verdicts = []
    for name in options.only or SET_UPS:
        if not shutil.which(SET_UPS[name].agent):
            print(f"{name}: not run, since {SET_UPS[name].agent} is not on the PATH")
            continue
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(run(name, Path(folder).resolve(), options))
    if verdicts and all(verdicts):
        return 0
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
