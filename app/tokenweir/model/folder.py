"""Read a model's files from a folder or the hub."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from tokenweir.errors import SetupError
from tokenweir.model.files import SERVER_ORIGIN, ModelFiles
from tokenweir.model.ranks import TEKKEN_NAMED_TOKENS, read_tekken, read_tiktoken
from tokenweir.model.shipped_templates import shipped_template
from tokenweir.model.source import NAME_THE_MODEL, Folder, open_folder, read_text, reading
from tokenweir.model.template import SUPPLY_A_TEMPLATE, ChatTemplate, NoTemplateError
from tokenweir.model.tokenizer_json import read_vocabulary
from tokenweir.model.vocabulary import Vocabulary

VOCABULARY_READERS: dict[str, Callable[[Folder], Vocabulary]] = {  # the first file that is there counts
    "tokenizer.json": lambda folder: read_vocabulary(_tokenizer_in(folder)),
    "tekken.json": read_tekken,
    "tiktoken.model": read_tiktoken,
}
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = [
    *VOCABULARY_READERS,
    *("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE),
    *("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "config.json"),
]
GENERATION_CONFIG_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class _ConfigFile(msgspec.Struct):
    """What is read of `config.json` and `generation_config.json`."""

    eos_token_id: int | list[int] | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    text_config: "_ConfigFile | None" = None  # where a model that also takes images describes its language model
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: int | None = None

    @property
    def end_ids(self) -> set[int]:
        if isinstance(self.eos_token_id, int):
            own = {self.eos_token_id}
        else:
            own = set(self.eos_token_id or ())
        if self.text_config:
            return own | self.text_config.end_ids
        return own

    @property
    def context_length(self) -> int | None:
        if self.text_config and self.text_config.context_length:
            return self.text_config.context_length
        return self.max_position_embeddings or self.n_positions

    @property
    def sampling(self) -> dict[str, float]:
        return {name: value for name in GENERATION_CONFIG_FIELDS if (value := getattr(self, name)) is not None}


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TemplateHolder(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None

    def by_name(self) -> dict[str, str]:
        if isinstance(self.chat_template, str):
            return {"default": self.chat_template}
        return {entry.name: entry.template for entry in self.chat_template or ()}


class _ListedToken(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_ListedToken] = []


class _TokenLists(msgspec.Struct):
    """The tokens that `tokenizer_config.json` adds."""

    added_tokens_decoder: dict[str, _ListedToken] = {}
    additional_special_tokens: list[str | _ListedToken] | None = None


def _tokenizer_in(folder: Folder) -> Tokenizer:
    """As transformers does, add the tokens that only the config lists, in the order of their ids."""
    text = read_text(folder.path / "tokenizer.json")
    tokenizer = Tokenizer.from_str(text)
    known = {token.content for token in msgspec.json.decode(text, type=_AddedTokens).added_tokens}
    lists = folder.read_json("tokenizer_config.json", _TokenLists)
    listed = [token for _, token in sorted(lists.added_tokens_decoder.items(), key=lambda entry: int(entry[0]))]
    for token in lists.additional_special_tokens or ():
        if isinstance(token, str):
            token = _ListedToken(token, special=True)
        listed.append(token)
    for token in listed:
        if token.content not in known:
            known.add(token.content)
            tokenizer.add_tokens([AddedToken(**msgspec.structs.asdict(token))])
    return tokenizer


def load_files(
    source: str, *, revision: str | None = None, chat_template: Path | None = None, servers_template: str | None = None
) -> ModelFiles:
    """`source` is a folder or a hub id. Either template replaces the model's own."""
    folder = open_folder(source, revision, FILES)
    vocabulary_file = _vocabulary_file(folder)
    with reading(folder.path / vocabulary_file):
        vocabulary = VOCABULARY_READERS[vocabulary_file](folder)
    named_tokens = _named_tokens(folder)
    if vocabulary_file == "tekken.json":
        named_tokens = TEKKEN_NAMED_TOKENS | named_tokens
    if chat_template:
        template, template_origin = ChatTemplate(read_text(chat_template), named_tokens), str(chat_template)
    elif servers_template:
        template, template_origin = ChatTemplate(servers_template, named_tokens), SERVER_ORIGIN
    else:
        template, template_origin = _own_template(folder, vocabulary, named_tokens)
    config = folder.read_json("config.json", _ConfigFile)
    generation = folder.read_json("generation_config.json", _ConfigFile)
    return ModelFiles(
        vocabulary,
        template,
        end_ids=frozenset(generation.end_ids | config.end_ids | vocabulary.ids_named(named_tokens.get("eos_token"))),
        sampling_defaults=generation.sampling,
        context_length=config.context_length,
        max_new_tokens=generation.max_new_tokens or None,
        vocabulary_origin=f"{vocabulary_file} of {folder}",
        template_origin=template_origin,
    )


def _vocabulary_file(folder: Folder) -> str:
    for name in VOCABULARY_READERS:
        if folder.has(name):
            return name
    raise SetupError(f"{folder} has no vocabulary ({' or '.join(VOCABULARY_READERS)}): {NAME_THE_MODEL}")


def _named_tokens(folder: Folder) -> dict[str, str]:
    """`bos_token` and its like, which templates print. Each is a string, or an object with the string inside."""
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in folder.read_json(file, dict[str, Any]).items():
            text = value
            if isinstance(value, dict):
                text = value.get("content")
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
    return named


def _own_template(folder: Folder, vocabulary: Vocabulary, named_tokens: dict[str, str]) -> tuple[ChatTemplate, str]:
    """The template, and where it was found."""
    for file in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        sources = _templates_in(folder, file)
        if sources.get("default"):
            for_tools = sources.get("tool_use")
            if folder.has(TOOL_TEMPLATE):
                for_tools = read_text(folder.path / TOOL_TEMPLATE)
            return ChatTemplate(sources["default"], named_tokens, for_tools), f"{file} of {folder}"
    if source := shipped_template(vocabulary, folder.read_json("config.json", dict[str, Any])):
        return ChatTemplate(source, named_tokens), "tokenweir, since the model has none"
    raise NoTemplateError(f"{folder} has no chat template: {SUPPLY_A_TEMPLATE}")


def _templates_in(folder: Folder, file: str) -> dict[str, str]:
    if file.endswith(".json"):
        return folder.read_json(file, _TemplateHolder).by_name()
    if folder.has(file):
        return {"default": read_text(folder.path / file)}
    return {}
