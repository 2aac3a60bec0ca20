"""Models made for the tests: GPT-2's vocabulary, plus whatever markers and template a test needs."""

import copy
import json
from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer

from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.model.tokenizer_json import read_vocabulary

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"


@cache
def _hub_tokenizer(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def tokenizer_with(markers=(), base=GPT2):
    """As in real vocabularies, a marker with a bar in it is special, and a plain tag is not."""
    tokenizer = copy.copy(_hub_tokenizer(base))
    tokenizer.add_tokens([AddedToken(marker, special="|" in marker, normalized=False) for marker in markers])
    return tokenizer


@cache
def vocabulary_with(*markers, base=GPT2):
    return read_vocabulary(tokenizer_with(markers, base))


def files_with(template, markers, end="<|end|>"):
    vocabulary = vocabulary_with(end, *markers)
    end_ids = frozenset({vocabulary.controls_by_text[end].id})
    return ModelFiles(vocabulary, ChatTemplate(template, {"eos_token": end}), end_ids)


def write_folder(folder, template, markers, end="<|end|>", **generation_config):
    """The same model as `files_with`, as the hub would serve it."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer_with((end, *markers))
    tokenizer.save(folder / "tokenizer.json", pretty=False)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    end_id = tokenizer.compile().token_to_id(end)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_id, **generation_config}))
    return folder
