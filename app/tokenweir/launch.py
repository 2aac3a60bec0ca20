"""`tokenweir launch`: start a coding agent on a running gateway.

An agent knows its maker's models only, and guesses the context of any other, so it compacts its history too late. Each
agent here has a function that tells it the gateway's own figures, by variables and flags that last for one run.
"""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, NoReturn

import httpx
import typer
from pydantic import BaseModel, ValidationError
from typer import Argument, Option

from tokenweir.errors import SetupError

KEY_VARIABLE = "TOKENWEIR_API_KEY"
PROVIDER = "tokenweir"  # the name under which an agent lists the gateway
TIMEOUT_SECONDS = 10
LONGEST_REPLY = 32_000  # what Claude Code and opencode ask for when they are told nothing
MOST_HEADROOM = 48_000  # for the longest reply and a long tool result

CLAUDE_MARGIN = 13_000  # Claude Code compacts this many tokens early, beside the room for a reply
CLAUDE_SHORT_CONTEXT = 64_000
# Left over from another set-up, these would bring along its key, its models or its provider.
CLAUDE_RIVAL_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)


class GatewayModel(BaseModel):
    """One model of a gateway's `GET /v1/models`."""

    id: str
    max_model_len: int | None = None
    max_output_tokens: int | None = None
    input_modalities: list[str] = ["text"]


class GatewayModels(BaseModel):
    data: list[GatewayModel]


@dataclass(frozen=True)
class AgentModel:
    """What an agent is told about its model."""

    url: str  # the gateway's, without `/v1`
    name: str
    context: int
    max_output: int
    modalities: list[str]
    has_key: bool

    @property
    def compact_at(self) -> int:
        """The length at which a history is summed up. The rest is for one more tool result, and for the summary."""
        return self.context - min(self.context // 4, MOST_HEADROOM)


@dataclass(frozen=True)
class AgentSettings:
    """What points an agent at a model. It never holds the key, so all of it can be shown."""

    variables: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    key_copy: str | None = None  # the variable that gets the key, for an agent that cannot be told to read ours


def _claude_settings(model: AgentModel) -> AgentSettings:
    # No setting lowers its margin. In a context of 32,768 that leaves 3,000 tokens beside its own prompt, so it would
    # compact at each file and then give up. A short context is therefore overstated, by what the margin has too much.
    window = model.context
    if model.context < CLAUDE_SHORT_CONTEXT:
        window = model.compact_at + model.max_output + CLAUDE_MARGIN
    variables = {
        "ANTHROPIC_BASE_URL": model.url,
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or a URL, key or model in its settings.json would beat ours
        "ANTHROPIC_MODEL": model.name,
        # Subagents and chores ask for a model by its family.
        **{f"ANTHROPIC_DEFAULT_{family}_MODEL": model.name for family in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output),
    }
    for name in CLAUDE_RIVAL_VARIABLES:
        if os.environ.get(name):
            variables[name] = ""
    flags = [
        "--disallowedTools=WebSearch",  # without the `=`, it would take the user's arguments for more tools
        # Its default mode would have the user's model judge which commands are safe, with a prompt of 33,000 tokens
        # for each. Without that mode it asks the user, and any other mode that the user has chosen still holds.
        '--settings={"disableAutoMode":"disable"}',
    ]
    if model.has_key:
        return AgentSettings(variables, flags, key_copy="ANTHROPIC_AUTH_TOKEN")
    variables["ANTHROPIC_AUTH_TOKEN"] = "none"  # without one it asks for a login
    return AgentSettings(variables, flags)


def _codex_settings(model: AgentModel) -> AgentSettings:
    provider = f"model_providers.{PROVIDER}"
    config: dict[str, str | int] = {
        "model": model.name,
        "model_provider": PROVIDER,
        f"{provider}.name": PROVIDER,
        f"{provider}.base_url": f"{model.url}/v1",
        f"{provider}.wire_api": "responses",
        "model_context_window": model.context,
        "model_auto_compact_token_limit": model.compact_at,
        "web_search": "disabled",
    }
    if model.has_key:
        config[f"{provider}.env_key"] = KEY_VARIABLE
    flags = []
    for name, value in config.items():
        # Values are read as TOML. Its strings are JSON's, but for surrogate pairs and a bare DEL.
        literal = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        flags += ["-c", f"{name}={literal}"]
    return AgentSettings(flags=flags)


def _opencode_settings(model: AgentModel) -> AgentSettings:
    if os.environ.get("OPENCODE_CONFIG_CONTENT"):
        raise SetupError("OPENCODE_CONFIG_CONTENT would be replaced: move its settings to opencode.json, and unset it")
    options = {"baseURL": f"{model.url}/v1"}
    entry = {
        "limit": {"context": model.context, "input": model.context, "output": model.max_output},
        "modalities": {"input": model.modalities, "output": ["text"]},
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model.name: entry}}
    if model.has_key:
        provider["env"] = [KEY_VARIABLE]
    config = {
        "provider": {PROVIDER: provider},
        "model": f"{PROVIDER}/{model.name}",
        "small_model": f"{PROVIDER}/{model.name}",
        "compaction": {"reserved": model.context - model.compact_at},  # it counts only if there is an `input` limit
        "permission": {"websearch": "deny"},
    }
    # opencode fills in `{env:NAME}` and `{file:PATH}` before it parses the text. In a model's name they stay text.
    content = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(config))
    return AgentSettings({"OPENCODE_CONFIG_CONTENT": content})


class AgentName(StrEnum):
    """An agent, by the name of its command."""

    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"


@dataclass(frozen=True)
class Agent:
    package: str  # on npm
    least_context: int  # for its own prompt, a reply and a file or two
    settings: Callable[[AgentModel], AgentSettings]


AGENTS = {
    AgentName.CLAUDE: Agent("@anthropic-ai/claude-code", 24_000, _claude_settings),
    AgentName.CODEX: Agent("@openai/codex", 16_000, _codex_settings),
    AgentName.OPENCODE: Agent("opencode-ai", 16_000, _opencode_settings),
}


def launch(
    agent: Annotated[AgentName, Argument(help="The agent's command.")],
    arguments: Annotated[list[str] | None, Argument(metavar="-- ARGS", help="Passed on to the agent.")] = None,
    url: Annotated[str, Option(help="The gateway's URL.")] = "http://127.0.0.1:8400",
    model: Annotated[str | None, Option(help="The model's name, if the gateway has several.")] = None,
    only_print: Annotated[bool, Option("--print", help="Show the command, and start nothing.")] = False,
) -> None:
    """Start a coding agent on a running gateway. If the gateway wants a key, put it in TOKENWEIR_API_KEY."""
    try:
        key = _read_key()
        settings = AGENTS[agent].settings(_find_model(agent, _gateway_url(url), model, key))
        command = [agent.value, *settings.flags, *(arguments or [])]
        if only_print:
            print(_as_shell_command(settings, command))
            return
        environment = os.environ | settings.variables
        if key:
            environment[KEY_VARIABLE] = key
        if settings.key_copy:
            environment[settings.key_copy] = key
        _become(agent, command, environment)
    except SetupError as error:
        print(f"tokenweir: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def _read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx would refuse it too, but with the key in its message
        raise SetupError(f"{KEY_VARIABLE} holds a character that cannot be sent in a header")
    return key


def _gateway_url(typed: str) -> str:
    """The gateway's root, whether or not it was typed with a scheme, `/v1` or a last slash."""
    text = typed.strip()
    if "://" not in text:
        text = f"http://{text}"
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise SetupError(f"--url is not a URL: {error}") from None
    if url.userinfo or url.query or url.fragment:
        raise SetupError(f"--url cannot have a password, a query or a fragment; a key goes in {KEY_VARIABLE}")
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"--url has to be like http://127.0.0.1:8400, and {typed!r} is not")
    return str(url).rstrip("/").removesuffix("/v1")


def _find_model(agent: AgentName, url: str, name: str | None, key: str) -> AgentModel:
    card = _choose(_list_models(url, key), name)
    context = card.max_model_len
    if not context:
        raise SetupError(
            f"the gateway does not know the context of {card.id!r}, so {agent} could not compact in time: "
            "the model is still loading, or its server is down or does not tell"
        )
    least = AGENTS[agent].least_context
    if context < least:
        raise SetupError(
            f"{card.id!r} has a context of {context:,} tokens, and {agent} needs {least:,} for its own prompt "
            "and some work: start the model server with a longer context"
        )
    # Agents keep the room for one reply free at all times, so a short context cannot afford a long reply.
    max_output = min(context // 8, card.max_output_tokens or LONGEST_REPLY, LONGEST_REPLY)
    return AgentModel(url, card.id, context, max_output, card.input_modalities, has_key=bool(key))


def _list_models(url: str, key: str) -> list[GatewayModel]:
    headers = {}
    if key:
        headers["authorization"] = f"Bearer {key}"
    try:
        response = httpx.get(f"{url}/v1/models", headers=headers, timeout=TIMEOUT_SECONDS)
    except httpx.HTTPError as error:
        raise SetupError(f"no gateway answers at {url} ({error}): start `tokenweir serve`, or give --url") from None
    if response.status_code == 401:
        if key:
            raise SetupError(f"the gateway at {url} does not accept the key in {KEY_VARIABLE}")
        raise SetupError(f"the gateway at {url} wants a key: put it in {KEY_VARIABLE}")
    try:
        return GatewayModels.model_validate_json(response.content).data
    except ValidationError:
        raise SetupError(f"{url}/v1/models gave no list of models (HTTP {response.status_code}): check --url") from None


def _choose(cards: list[GatewayModel], name: str | None) -> GatewayModel:
    if not cards:
        raise SetupError("the gateway has no model yet: it is still starting, or cannot reach its model server")
    names = ", ".join(repr(card.id) for card in cards)
    if name is None:
        if len(cards) > 1:
            raise SetupError(f"the gateway has several models, so choose one with --model: {names}")
        return cards[0]
    for card in cards:
        if card.id == name:
            return card
    raise SetupError(f"the gateway has no model {name!r}, only {names}")


def _as_shell_command(settings: AgentSettings, command: list[str]) -> str:
    """A command for a POSIX shell, which names the key's variable in place of the key."""
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.variables.items()]
    if settings.key_copy:
        lines.append(f'{settings.key_copy}="${KEY_VARIABLE}"')
    lines.append(shlex.join(command))
    return " \\\n".join(lines)


def _become(agent: AgentName, command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process with the agent, which so has the terminal, the signals and the exit status to itself."""
    program = shutil.which(agent)
    if program is None:
        raise SetupError(f"{agent} is not on the PATH: install it with `npm install -g {AGENTS[agent].package}`")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the agent's commands would inherit that
    try:
        os.execve(program, command, environment)
    except (OSError, ValueError) as error:
        raise SetupError(f"{program} cannot be started: {error}") from None
