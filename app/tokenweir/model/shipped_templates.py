"""Chat templates of our own, for models that are published without one."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from tokenweir.model.vocabulary import Vocabulary


def shipped_template(vocabulary: Vocabulary, config: Mapping[str, Any]) -> str | None:
    """The source of the template that fits a vocabulary, if we have one. `config` is the model's `config.json`."""
    if "｜DSML｜" not in vocabulary.controls_by_text:
        return None
    edition = "v3.2" if _is_before_v4(vocabulary, config) else "v4"
    source = (files("tokenweir.model") / "templates" / "deepseek.jinja").read_text(encoding="utf-8")
    return f'{{% set edition = "{edition}" %}}\n{source}'


def _is_before_v4(vocabulary: Vocabulary, config: Mapping[str, Any]) -> bool:
    model_type = str(config.get("model_type"))
    if model_type.startswith("deepseek_v"):
        return model_type.startswith("deepseek_v3")
    # Every full DeepSeek vocabulary has the first of these tokens, and V4 added the second.
    return (
        "<｜fim▁hole｜>" in vocabulary.controls_by_text and "<｜latest_reminder｜>" not in vocabulary.controls_by_text
    )
