"""Chat templates of our own, for models that are published without one."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from tokenweir.model.vocabulary import Vocabulary

_DEEPSEEK_EDITIONS = {"deepseek_v3": "v3.2", "deepseek_v32": "v3.2", "deepseek_v4": "v4", "deepseek_v41": "v4.1"}


def shipped_template(vocabulary: Vocabulary, config: Mapping[str, Any]) -> str | None:
    """The source of the template that fits a vocabulary, if we have one. `config` is the model's `config.json`."""
    if "｜DSML｜" not in vocabulary.controls_by_text:
        return None
    edition = _deepseek_edition(vocabulary, config)
    if edition is None:
        return None
    source = (files("tokenweir.model") / "templates" / "deepseek.jinja").read_text(encoding="utf-8")
    return f'{{% set edition = "{edition}" %}}\n{source}'


def _deepseek_edition(vocabulary: Vocabulary, config: Mapping[str, Any]) -> str | None:
    """None for one that came after ours: another edition's prompt would fail in silence."""
    model_type = str(config.get("model_type"))
    if model_type.startswith("deepseek_v"):
        return _DEEPSEEK_EDITIONS.get(model_type.removesuffix("_text").replace("v4_1", "v41"))
    tokens = vocabulary.controls_by_text
    if "<｜System｜>" in tokens:
        return "v4.1"
    # Every full DeepSeek vocabulary has the first of these tokens, and V4 added the second.
    if "<｜fim▁hole｜>" in tokens and "<｜latest_reminder｜>" not in tokens:
        return "v3.2"
    return "v4"
