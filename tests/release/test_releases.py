"""Today's tokenweir offers all that each release did. It may add to it."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.release.surface import SUBJECTS

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/offered"))


def losses(offered, today, place=""):
    """Each place where something that was offered is gone or different."""
    if isinstance(offered, dict) and isinstance(today, dict):
        for key, value in offered.items():
            yield from losses(value, today[key], f"{place}/{key}") if key in today else [f"{place}/{key} is gone"]
    elif isinstance(offered, list) and isinstance(today, list) and len(offered) == len(today):
        for position, value in enumerate(offered):
            yield from losses(value, today[position], f"{place}/{position}")
    elif offered != today:
        yield f"{place} was {json.dumps(offered)}, and is {json.dumps(today)}"


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.__name__)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_a_release_offered_is_lost(release, subject, chat_folder):
    offered = json.loads((release / "offered" / f"{subject.__name__}.json").read_text(encoding="utf-8"))
    changed = yaml.safe_load((release / "changed.yaml").read_text()) or {}
    differences = losses(offered, subject(release / "given", chat_folder))
    lost = [difference for difference in differences if not any(re.match(place, difference) for place in changed)]
    assert not lost, "\n".join(lost)


def test_an_addition_is_no_loss_but_a_change_is():
    offered = {"kept": 1, "changed": [{"a": 1}], "shorter": [1, 2], "removed": None}
    today = {"kept": 1, "changed": [{"a": 2, "b": 3}], "shorter": [1], "added": 4}
    expected = ["/changed/0/a was 1, and is 2", "/shorter was [1, 2], and is [1]", "/removed is gone"]
    assert list(losses(offered, today)) == expected
