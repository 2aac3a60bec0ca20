"""Chat templates of our own, for models that are published without one."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from tokenweir.model.vocabulary import Vocabulary


def shipped_template(vocabulary: Vocabulary, config: Mapping[str, Any]) -> str | None:
    """The source of the template that fits a vocabulary, if we have one. `config` is the model's `config.json`."""
    if "｜DSML｜" not in vocabulary.controls_by_text:
        return None
    edition = "v3.2" if str(config.get("model_type")).startswith("deepseek_v3") else "v4"
    source = (files("tokenweir.model") / "templates" / "deepseek.jinja").read_text(encoding="utf-8")
    return f'{{% set edition = "{edition}" %}}\n{source}'
