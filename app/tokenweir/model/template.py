"""A model's chat template."""

import json
import pickle
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from types import BuiltinMethodType
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2 import TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from tokenweir.errors import RequestError, SetupError
from tokenweir.waiting import stop_if_abandoned

DICT_ATTRIBUTES = frozenset(dir(dict))
JINJA_TYPES = frozenset({Namespace, LoopContext})
# Of these types, the sandbox hides only the names that start with an underscore.
PLAIN_TYPES = JINJA_TYPES | {dict, list, str}
JINJA_KEYWORDS = frozenset({"_loop_vars", "_block_vars"})
_CHANGING_METHOD = re.compile(r"\b(append|clear|extend|insert|pop|popitem|remove|reverse|setdefault|sort|update)\b")
_PARTS_AT_ONCE = 64  # of a rendering, before it is asked whether that is still wanted


class _Compiler(CodeGenerator):
    """Writes the commonest look-up straight into a template's code: `message.role` or `message["role"]`."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._write_look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._write_look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _write_look_up(self, subject: nodes.Expr, key: str, otherwise: str, frame: Frame) -> None:
        name = self.temporary_identifier()
        self.write(f"({name}[{key!r}] if type({name} := ")
        self.visit(subject, frame)
        self.write(f") is dict and {key!r} in {name} else environment.{otherwise}({name}, {key!r}))")


class Sandbox(SandboxedEnvironment):
    """Templates edited for llama.cpp change lists and dicts in place. That is allowed, so hand them copies.

    A long chat makes thousands of look-ups. The overrides give Jinja's own answers, by a shorter way.
    """

    code_generator_class = _Compiler

    def __init__(self) -> None:
        extensions: list[str | type[Extension]] = ["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)
        if type(obj) in JINJA_TYPES and attribute[0] != "_" and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() <= JINJA_KEYWORDS:
            if type(function) is Macro and _takes_just(function, args):
                return function._func(*args)
            # These take no context, and cannot be marked unsafe. Jinja has wrapped `str.format` by now.
            if type(function) in (Macro, BuiltinMethodType):
                return function(*args)
        stop_if_abandoned()  # a loop that prints nothing starts with `range` or `namespace`
        if function is Namespace:
            return Namespace(*args, **{name: kwargs[name] for name in kwargs if name not in JINJA_KEYWORDS})
        return super().call(context, function, *args, **kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in PLAIN_TYPES:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _takes_just(macro: Macro, args: Sequence[object]) -> bool:
    """Whether Jinja would hand these arguments to the macro's body as they are, and its text back."""
    has_extras = macro.catch_kwargs or macro.catch_varargs or macro.caller or macro._default_autoescape
    return len(args) == len(macro.arguments) and not has_extras


class _GenerationTag(Extension):
    """`{% generation %}` marks spans for training, and only prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    if not (ensure_ascii or separators or sort_keys) and indent is None:
        return "".join(_plain_json(value, 0))
    return _json_encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys).encode(value)


# The encoder that `json.dumps(value, ensure_ascii=False)` makes anew for each value, at more cost than a short one's.
_plain_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ": ", ", ", False, False, True
)


@lru_cache(maxsize=16)
def _json_encoder(ensure_ascii: bool, indent: int | None, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


SUPPLY_A_TEMPLATE = "supply one with --chat-template FILE (`chat_template:` in the config)"


class NoTemplateError(SetupError):
    """The model's files hold no chat template."""


class TemplateRefusalError(RequestError):
    """The template raised, or failed, on this conversation."""


class ChatTemplate:
    """A compiled template. `tool_source` is the second one that some models have for requests with tools."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        self.source = source + (tool_source or "")
        self.named_tokens = named_tokens
        self._sources = [source, tool_source or ""]
        self._may_change_data = bool(_CHANGING_METHOD.search(self.source))
        self._default = _compile(source)
        self._globals = {**self._default.globals, "tools": None, "documents": None, **named_tokens}
        self._with_tools = self._default
        if tool_source:
            self._with_tools = _compile(tool_source)

    def variables(self) -> set[str]:
        """The names that it reads, and that may be given to it."""
        trees = map(Sandbox().parse, self._sources)
        return {name for tree in trees for name in jinja2.meta.find_undeclared_variables(tree)}

    def render(self, *, messages: Sequence[dict[str, Any]] = (), **variables: Any) -> str:
        """A template that may change what it is given gets copies of all but the messages, which are its to use up."""
        template = self._default
        if variables.get("tools"):
            template = self._with_tools
        try:
            if self._may_change_data:
                variables = pickle.loads(pickle.dumps(variables))  # on JSON data, this is much faster than `deepcopy`
            given = {**self._globals, **variables, "messages": messages}
            output = template.root_render_func(template.new_context(given, shared=True))
            parts: list[str] = []
            while more := list(islice(output, _PARTS_AT_ONCE)):
                parts += more
                stop_if_abandoned()
            return "".join(parts)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusalError(f"the model's chat template refused the request: {error}") from error


def _compile(source: str) -> jinja2.Template:
    try:
        template = Sandbox().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"the chat template does not parse at line {error.lineno} ({error.message}): {SUPPLY_A_TEMPLATE}"
        ) from error
    template.globals = dict(template.globals)  # each rendering copies them, which is slow from Jinja's chain of maps
    return template
