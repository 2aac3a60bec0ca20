"""What a chat template can and cannot do."""

from dataclasses import dataclass
from typing import Any

from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.prompt.conversation import Effort


@dataclass(frozen=True)
class Habits:
    shows_tools: bool
    renders_calls: bool
    string_arguments: bool = False
    parallel_calls: bool = True

    def thinking_kwargs(self, effort: Effort) -> dict[str, Any]:
        return {"enable_thinking": effort != "none", "thinking": effort != "none"}


def probe_habits(template: ChatTemplate) -> Habits:
    schema = {"type": "object", "properties": {"k": {"type": "string", "description": "K."}}, "required": ["k"]}
    tools = [{"type": "function", "function": {"name": "shown_tool", "description": "D.", "parameters": schema}}]

    def render(*calls: Any) -> str:
        made = [{"id": "a1B2c3D40", "type": "function", "function": {"name": "f_1", "arguments": a}} for a in calls]
        reply = [{"role": "assistant", "content": "", "tool_calls": made}] if calls else []
        try:
            return template.render(messages=[{"role": "user", "content": "Hi"}, *reply], tools=tools)
        except TemplateRefusalError:
            return ""

    objects = "Zq1" in render({"k": "Zq1"})
    strings = not objects and "Zq1" in render('{"k": "Zq1"}')
    parallel = strings or "Zq2" in render({"k": "Zq1"}, {"k": "Zq2"})
    return Habits("shown_tool" in render(), objects or strings, strings, parallel)
