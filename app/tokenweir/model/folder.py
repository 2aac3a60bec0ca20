"""Read a model's files from a folder or the hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.model.tokenizer_json import read_vocabulary

FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json", "config.json"]


def load_files(source: str, *, revision: str | None = None, chat_template: Path | None = None) -> ModelFiles:
    """`source` is a folder or a hub id. `chat_template` replaces the model's own."""
    folder = Path(source) if Path(source).is_dir() else Path(snapshot_download(source, allow_patterns=FILES))
    vocabulary = read_vocabulary(Tokenizer.from_file(folder / "tokenizer.json"))
    settings = _read_json(folder / "tokenizer_config.json")
    named = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    path = chat_template or folder / "chat_template.jinja"
    template = ChatTemplate(path.read_text() if path.exists() else settings["chat_template"], named)
    ends = _read_json(folder / "generation_config.json").get("eos_token_id", [])
    return ModelFiles(vocabulary, template, frozenset(ends if isinstance(ends, list) else [ends]))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
