"""The model that every gateway serves: a vocabulary and a template, without weights."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

NAME = "bench"
CONTEXT_LENGTH = 262_144
END_OF_TURN = "<|im_end|>"
SPECIAL_TOKENS = ("<|im_start|>", END_OF_TURN)
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")


class Model:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.end_id: int = self._tokenizer.token_to_id(END_OF_TURN)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def spell(self, token: int) -> str:
        return self._tokenizer.decode([token])


def prepare_model(folder: Path, source: Path | None) -> Model:
    """Fill a new folder with the files of `source`, or with a stand-in, and add the settings that it lacks."""
    folder.mkdir()
    if source:
        for file in source.resolve().iterdir():
            (folder / file.name).symlink_to(file)
    else:
        _write_stand_in(folder)
    model = Model(folder)
    end = {"eos_token_id": model.end_id}
    sizes = {"vocab_size": len(model.vocabulary), "max_position_embeddings": CONTEXT_LENGTH}
    # Without a config.json, smg looks for one again on every request, and stalls under load.
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]} | sizes | end
    for name, settings in (("config.json", config), ("generation_config.json", end)):
        if not (folder / name).exists():
            (folder / name).write_text(json.dumps(settings))
    return model


def _write_stand_in(folder: Path) -> None:
    """GPT-2's vocabulary, with Qwen3's markers added and a template in Qwen3's format."""
    # Edited as JSON: `tokenizers` would save it in a newer version of the format than smg reads.
    tokenizer = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())
    verbatim = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for token, text in enumerate((*SPECIAL_TOKENS, *TAGS), start=len(tokenizer["model"]["vocab"])):
        tokenizer["added_tokens"].append({"id": token, "content": text, "special": text in SPECIAL_TOKENS} | verbatim)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = Path(__file__).with_name("chat_template.jinja").read_text(encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END_OF_TURN, "chat_template": template}))
