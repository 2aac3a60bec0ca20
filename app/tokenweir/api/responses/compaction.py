"""Compaction: the model sums a history up, and the summary travels in the item that the client sends back."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile

from msgspec.structs import replace

from tokenweir.errors import ContextOverflowError
from tokenweir.generation.job import TOKENS_IF_CONTEXT_UNKNOWN, render_prompts
from tokenweir.generation.request import GenerationRequest
from tokenweir.prompt.conversation import SYSTEM_ROLES, Conversation, Message, join_texts, paragraphs
from tokenweir.routing.replicas import Pool

INSTRUCTION = (
    "Stop here, and write a summary of the conversation so far. It will replace the conversation, so whoever goes on "
    "with the work will know nothing else. Say what the user wants, with their rules and preferences; what has been "
    "done, found and decided; and what remains to do. Keep the names, paths, numbers and errors that are still needed, "
    "exactly as they are. Call no tool, and reply with the summary alone."
)
LONGEST_SUMMARY = 4096  # tokens
_TRANSCRIPT_HEADING = "This is the record of a conversation between a user and you. Long passages have been shortened."
_GAP = "\n[...]\n"
_CHARACTERS_PER_TOKEN = 4  # a first guess, which counting corrects
_SHORTEST_ENTRY = 200  # characters
_USERS_SHARE = 16  # a user's words, and an earlier summary, may be so many times as long as any other entry


def summary_request(request: GenerationRequest) -> GenerationRequest:
    """The request for a summary of another's conversation. It has no tools, so the model cannot go on with the work."""
    assert request.conversation
    messages = [replace(message, added_tools=()) for message in request.conversation.messages]
    messages = [message for message in messages if message.text or message.role not in SYSTEM_ROLES]
    messages.append(Message("user", INSTRUCTION))
    conversation = Conversation(messages, template_kwargs=request.conversation.template_kwargs, effort="none")
    return GenerationRequest(conversation, sampling=request.sampling, affinity=request.affinity)


def with_room_for_summary(request: GenerationRequest, pool: Pool) -> GenerationRequest:
    """A history that leaves too little room becomes a shortened transcript, which any template can show."""
    assert request.conversation
    context = pool.context_length
    room = min(LONGEST_SUMMARY, (context or TOKENS_IF_CONTEXT_UNKNOWN) // 5)
    # A model that cannot stop thinking must still get to the summary.
    request = replace(request, max_tokens=room, thinking_budget=room // 4)
    if context is None:
        return request
    limit = context - room
    with suppress(ContextOverflowError):
        if _count(request, pool, limit) <= limit:
            return request

    conversation = request.conversation
    assert conversation
    # The client sends its instructions again with the summary.
    history = list(dropwhile(lambda message: message.role in SYSTEM_ROLES, conversation.messages[:-1]))
    characters = limit * _CHARACTERS_PER_TOKEN
    while True:
        transcript = _transcript(history, characters)
        question = Message("user", paragraphs(_TRANSCRIPT_HEADING, transcript, INSTRUCTION))
        request = replace(request, source=replace(conversation, messages=[question]))
        tokens = _count(request, pool, None)
        if tokens <= limit or len(transcript) <= _SHORTEST_ENTRY:
            return request
        characters = int(len(transcript) * 0.95 * limit / tokens)


def _count(request: GenerationRequest, pool: Pool, limit: int | None) -> int:
    return len(render_prompts(pool, request, limit)[0].ids)


def _transcript(messages: Sequence[Message], characters: int) -> str:
    """The longest entries lose their middles first. If that is not enough, so does the whole."""
    entries = list(map(_entry, messages))
    shares = [1] * len(messages)
    for position, message in enumerate(messages):
        if message.role == "user":
            shares[position] = _USERS_SHARE

    def length(longest: int) -> int:
        return sum(min(len(entry), longest * share) + 2 for entry, share in zip(entries, shares, strict=True))

    longest = characters
    while longest > _SHORTEST_ENTRY and length(longest) > characters:
        longest = longest * 9 // 10
    shortened = (_shortened(entry, longest * share) for entry, share in zip(entries, shares, strict=True))
    return _shortened(paragraphs(*shortened), characters)


def _entry(message: Message) -> str:
    calls = [f"Called {call.name} with {call.arguments}" for call in message.calls]
    return join_texts([f"[{message.role}]", message.text, *calls])


def _shortened(text: str, characters: int) -> str:
    if len(text) <= characters:
        return text
    half = max(1, (characters - len(_GAP)) // 2)
    return text[:half] + _GAP + text[-half:]
