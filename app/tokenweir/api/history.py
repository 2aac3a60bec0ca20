"""What agents put into a history of their own accord, whichever API carries it: notes, and tools that come and go."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import SYSTEM_ROLES, Message, Tool, paragraphs

# Each family of templates has its own switch for showing the reasoning of earlier turns.
KEEP_REASONING = {
    "clear_thinking": False,
    "preserve_thinking": True,
    "drop_thinking": False,
    "truncate_history_thinking": False,
    "keep_past_thinking": True,
}

# Claude Code starts its system text with this line. It differs in each request, and would defeat the prefix cache.
# A relay may join the next text to it with no line break, so the line ends with its last `key=value;`.
_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^{_BILLING}(?:(?: *[\w-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)

_NOTE_START = re.compile(r"\s*<(system[-_][a-z]+|environment_(?:details|context)|[a-z]+[-_]notification)>")
_TOOL_LOADED = "Tool loaded."  # Claude Code's note beside a search's result
_QUOTES_THE_USER = re.compile(r"\bThe user (?:has )?sent (?:a new|the following) message")
_SUMMARY_HEADING = "The earlier part of this conversation was replaced by this summary. Go on from where it ends."


def is_clients_note(text: str) -> bool:
    """Whether a text holds only what an agent's own program has to say, with no word of its user's."""
    position = 0
    while start := _NOTE_START.match(text, position):
        closer = f"</{start[1]}>"
        end = text.find(closer, start.end())
        if end < 0:
            return False
        position = end + len(closer)
    rest = text[position:].strip()
    if position == 0:
        return rest == _TOOL_LOADED
    return rest in ("", _TOOL_LOADED) and not _QUOTES_THE_USER.search(text)


def tidied(messages: Iterable[Message]) -> list[Message]:
    """The messages without the billing line, and with a client's notes in a tool loop as system messages.

    As a user's message, such a note would end the loop, and most templates would then drop the loop's reasoning.
    """
    kept = []
    follows_result = False
    for message in messages:
        if message.role in SYSTEM_ROLES:
            if _BILLING in message.text:
                message = replace(message, text=_BILLING_LINE.sub("", message.text))
                if not (message.text or message.added_tools):
                    continue
        elif follows_result and message.role == "user" and is_clients_note(message.text):
            message = replace(message, role="system")
        else:
            follows_result = message.role == "tool"
        kept.append(message)
    return kept


def after_compaction(before: Sequence[Message], kept: Sequence[Message], summary: str) -> list[Message]:
    """A history in which a summary stands for all the messages `before` it, but for those that are `kept`."""
    staying = set(map(id, kept))
    found = [tool for message in before if id(message) not in staying for tool in message.added_tools]
    return [*kept, Message("user", paragraphs(_SUMMARY_HEADING, summary), added_tools=found)]


class Toolbox:
    """A request's tools, as its history finds, adds and withdraws them.

    A tool that comes in mid conversation belongs to the message that brings it, so the earlier prompt stays.
    """

    def __init__(self) -> None:
        self.known: dict[str, Tool] = {}
        self._first: dict[str, Tool] = {}  # offered from the start
        self._shown: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()

    def declare(self, tool: Tool, is_deferred: bool = False) -> None:
        name = tool["function"]["name"]
        self.known[name] = tool
        if not is_deferred:
            self._first[name] = self._shown[name] = tool

    def load(self, names: Iterable[str]) -> list[Tool]:
        """Offer known tools from here on. Returns those that the model has not been shown yet."""
        new = []
        for name in names:
            self._withdrawn.discard(name)
            if name in self.known and self._shown.get(name) != self.known[name]:
                self._shown[name] = self.known[name]
                new.append(self.known[name])
        return new

    def withdraw(self, names: Iterable[str]) -> None:
        self._withdrawn.update(names)

    def require(self, names: Iterable[str]) -> None:
        """A tool that `tool_choice` names has to be offered, even if it was never found."""
        for name in names:
            if name in self.known and name not in self._shown:
                self.declare(self.known[name])

    def first_tools(self) -> list[Tool]:
        return self._offered(self._first.values())

    def without_withdrawn(self, messages: list[Message]) -> list[Message]:
        if not self._withdrawn:
            return messages
        return [replace(message, added_tools=self._offered(message.added_tools)) for message in messages]

    def _offered(self, tools: Iterable[Tool]) -> list[Tool]:
        return [tool for tool in tools if tool["function"]["name"] not in self._withdrawn]


def hosted_refusal(tool_type: str, param: str) -> RequestError:
    """A model that lacks the tool which it is asked to use would make its results up."""
    subject = "the request has no other kind of tool"
    if param == "tool_choice":
        subject = "`tool_choice` forces it"
    message = f"a tool of type {tool_type[:60]!r} is not served, and {subject}: tokenweir has no hosted tools"
    return RequestError(message, param=param, code="hosted_tool_unsupported")
