"""What a chat template can and cannot do."""

from typing import Literal

from msgspec import Struct

from tokenweir.prompt.dialect import Dialect
from tokenweir.prompt.thinking import Thinking

Kind = Literal["start", "user", "answer", "calls", "result"]

SHORT_ID = "{hash}"  # nine letters or digits
NAMING_ID = "functions.{name}:{index}"


class Habits(Struct, frozen=True):
    """Whatever is false here is refused or dropped by the template, and has to be put in another way."""

    shows_tools: bool = True
    renders_calls: bool = True
    renders_later_calls: bool = True  # as it does the first turn's
    calls_without_tools: bool = True  # some models have a second template for tools, and only that one knows calls
    parallel_calls: bool = True  # if not, the turn is split into one for each call
    text_beside_calls: bool = True  # if not, the text gets a turn of its own
    reasoning_beside_both: bool = True  # text and calls; if not, it joins the text
    call_id_form: str | None = None  # with the placeholders {hash}, {name} and {index}
    repeated_ids: bool = True
    renders_results: bool = True
    unnamed_results: bool = True
    stray_results: bool = True  # those that answer no call
    system_role: bool = True
    system_in_tool_loop: bool = True  # some write the system text only beside a final user message
    repeated_system: bool = True
    late_system: bool = True
    developer_role: bool = True
    empty_messages: bool = True
    without_user: bool = True  # a conversation that has no user message
    refused_steps: frozenset[tuple[Kind, Kind]] = frozenset()  # from one message to the next
    dialect: Dialect = Dialect()
    thinking: Thinking = Thinking()
