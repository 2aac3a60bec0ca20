"""A model's files from a llama-server, for operators who have nothing but its GGUF."""

from pathlib import Path

import httpx
import msgspec

from tokenweir.errors import SetupError
from tokenweir.model.files import ModelFiles
from tokenweir.model.shipped_templates import shipped_template
from tokenweir.model.source import NAME_THE_MODEL, read_text
from tokenweir.model.template import SUPPLY_A_TEMPLATE, ChatTemplate
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.llamacpp_vocabulary import KeyRefusedError, LlamaServer, UnusableAnswerError, fetch_vocabulary

ORIGIN = "llama-server"
CHATML_MARKER = "<|im_start|>"


class _SamplingDefaults(msgspec.Struct):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = msgspec.field(default=None, name="repeat_penalty")


class _Settings(msgspec.Struct):
    n_ctx: int
    params: _SamplingDefaults


class _Props(msgspec.Struct):
    default_generation_settings: _Settings
    chat_template: str = ""
    chat_template_tool_use: str | None = None
    bos_token: str = ""
    eos_token: str = ""


def fetch_files(client: httpx.Client, model: str | None, *, chat_template: Path | None = None) -> ModelFiles:
    """Blocks. `client` has the server's base URL and key, and has to stay open: the encoder goes on using it."""
    server = LlamaServer(client, model)
    try:
        props = server.ask("/props", _Props)
        vocabulary, end_ids = fetch_vocabulary(server)
    except KeyRefusedError as error:
        raise SetupError(f"{error}: set the upstream's `api_key:` in the config") from error
    except UnusableAnswerError as error:
        raise SetupError(f"{error}, so it cannot supply the model's files: {NAME_THE_MODEL}") from error
    # For a GGUF that has no BOS, the server names some ordinary token.
    reported = {"bos_token": props.bos_token, "eos_token": props.eos_token}
    named_tokens = {name: text for name, text in reported.items() if text in vocabulary.controls_by_text}
    if chat_template:
        template, template_origin = ChatTemplate(read_text(chat_template), named_tokens), str(chat_template)
    else:
        template, template_origin = _own_template(props, vocabulary, named_tokens)
    settings = props.default_generation_settings
    defaults = msgspec.structs.asdict(settings.params)
    return ModelFiles(
        vocabulary,
        template,
        end_ids | vocabulary.ids_named(props.eos_token),
        # The server keeps them in single precision, where 0.8 is 0.800000012.
        sampling_defaults={name: round(value, 6) for name, value in defaults.items() if value is not None},
        context_length=settings.n_ctx or None,
        vocabulary_origin=ORIGIN,
        template_origin=template_origin,
    )


def _own_template(props: _Props, vocabulary: Vocabulary, named_tokens: dict[str, str]) -> tuple[ChatTemplate, str]:
    """The template, and where it was found."""
    # For a GGUF that has none, the server reports ChatML, whether or not the model knows its markers.
    is_stand_in = CHATML_MARKER in props.chat_template and CHATML_MARKER not in vocabulary.controls_by_text
    if props.chat_template and not is_stand_in:
        bos = vocabulary.spell(vocabulary.prefix_ids)
        for_tools = props.chat_template_tool_use and _starting_with(bos, props.chat_template_tool_use)
        return ChatTemplate(_starting_with(bos, props.chat_template), named_tokens, for_tools), ORIGIN
    if source := shipped_template(vocabulary, config={}):
        return ChatTemplate(source, named_tokens), "tokenweir, since the model has none"
    raise SetupError(f"llama-server's GGUF has no chat template: {SUPPLY_A_TEMPLATE}")


def _starting_with(bos: str, source: str) -> str:
    """The server puts BOS before its own prompts, so a template that was edited for it may leave BOS out."""
    return source if "bos_token" in source or bos in source else "{{ bos_token }}" + source
