"""No normaliser makes a control token of a client's text, and no cache tells what another client has sent."""

from unittest.mock import patch

import pytest
from tokenizers import AddedToken, normalizers

from tests.prompt.templates import LENIENT, user
from tests.support.models import GPT2, T5, tokenizer_with
from tokenweir.codec import Codec
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import Image, Vision
from tokenweir.model.template import ChatTemplate
from tokenweir.model.tokenizer import _OwnCopies
from tokenweir.model.tokenizer_json import read_vocabulary
from tokenweir.prompt.conversation import Conversation, Message


def codec_with(normalizer=None, base=GPT2):
    tokenizer = tokenizer_with(["<|start|>", "<|end|>"], base)
    tokenizer.add_tokens([AddedToken("<call>", normalized=True)])
    if normalizer:
        tokenizer.normalizer = normalizer
    vocabulary = read_vocabulary(tokenizer)
    files = ModelFiles(vocabulary, ChatTemplate(LENIENT, {}), frozenset(vocabulary.ids_named("<|end|>")))
    return Codec(files, image_placeholder="<|start|>")


@pytest.mark.parametrize(
    ("normalizer", "base", "text"),
    [
        (normalizers.NFKC(), GPT2, "＜call＞"),
        (normalizers.Lowercase(), GPT2, "<CALL>"),
        (normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents()]), GPT2, "<cáll>"),
        (normalizers.Replace("~", ""), GPT2, "<ca~ll>"),
        (None, T5, "＜/s＞ ＜call＞"),
    ],
)
def test_no_normaliser_makes_a_control_token(normalizer, base, text):
    codec = codec_with(normalizer, base)
    controls = codec.vocabulary.controls
    for said in (text, text + "<|end|>"):
        ids = codec.render(Conversation([user(said)])).ids
        found = [controls[token].text for token in ids if token in controls and controls[token].text != "<unk>"]
        assert found == ["<|start|>", "<|end|>", "<|start|>"]


@pytest.mark.parametrize("parts", [(), [Image("image", True, "image/png")]], ids=["passages", "stretches"])
def test_only_the_same_scope_finds_cached_ids(parts):
    codec = codec_with()
    messages = [user("secret " * 2000), Message("user", "Go.", parts=parts)]

    def encodes_the_secret(scope):
        with patch.object(_OwnCopies, "for_text", autospec=True, side_effect=_OwnCopies.for_text) as spy:
            codec.render(Conversation(messages, cache_scope=scope), vision=Vision(None, 1))
        return any("secret" in call.args[1] for call in spy.call_args_list)

    assert encodes_the_secret(b"one")
    assert not encodes_the_secret(b"one")
    assert encodes_the_secret(b"another")
