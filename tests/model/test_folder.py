import json

import pytest

from tests.support.models import SMALL_MODEL, write_folder
from tokenweir.errors import SetupError
from tokenweir.model.folder import load_files

END = 50257  # the first id after GPT-2's own


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", "own", ["<|stop|>"])


def write(folder, files):
    """A string is written as it is, None removes the file, and anything else becomes JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return str(folder)


def test_a_model_on_the_hub():
    files = load_files(SMALL_MODEL)
    prompt = files.template.render(messages=[{"role": "system", "content": "Hi"}])
    assert prompt == "<|im_start|>system\nHi<|im_end|>\n"
    assert files.vocabulary.tokenizer.encode(prompt) == [1, 9690, 198, 26843, 2, 198]
    assert (files.end_ids, files.context_length, files.sampling_defaults) == ({2}, 8192, {})
    assert files.vocabulary_origin.startswith(f"tokenizer.json of {SMALL_MODEL}@")
    assert files.template_origin.startswith(f"tokenizer_config.json of {SMALL_MODEL}@")


def test_a_folder_in_the_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert load_files("~/model").template_origin == f"chat_template.jinja of {folder}"


NAMED_LIST = [{"name": "tool_use", "template": "for tools"}, {"name": "default", "template": "listed"}]


@pytest.mark.parametrize(
    ("files", "plain", "with_tools"),
    [
        ({"tokenizer_config.json": {"chat_template": "older"}}, "own", "own"),
        ({"chat_template.jinja": "\ufeffé"}, "é", "é"),
        ({"additional_chat_templates/tool_use.jinja": "for tools"}, "own", "for tools"),
        ({"chat_template.jinja": None, "chat_template.json": {"chat_template": "json"}}, "json", "json"),
        ({"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": "older"}}, "older", "older"),
        ({"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": NAMED_LIST}}, "listed", "for tools"),
    ],
)
def test_where_a_template_may_be(folder, files, plain, with_tools):
    template = load_files(write(folder, files)).template
    assert (template.render(), template.render(tools=[{}])) == (plain, with_tools)


def test_the_operators_template_replaces_both_of_the_models(folder):
    source = write(folder, {"additional_chat_templates/tool_use.jinja": "for tools", "mine": "mine{{ eos_token }}"})
    files = load_files(source, chat_template=folder / "mine")
    assert files.template.render(tools=[{}]) == "mine<|end|>"
    assert files.template_origin == str(folder / "mine")


def test_a_model_without_a_template_gets_a_shipped_one(tmp_path):
    folder = write_folder(tmp_path, "", ["｜DSML｜"])
    files = load_files(write(folder, {"chat_template.jinja": None}))
    assert "<｜User｜>Hi" in files.template.render(messages=[{"role": "user", "content": "Hi"}])
    assert files.template_origin == "tokenweir, since the model has none"


def test_named_tokens(folder):
    files = {
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}, "eos_token": "older"},
        "tokenizer_config.json": {"eos_token": {"content": "<|end|>"}, "pad_token": None, "add_bos_token": True},
    }
    assert load_files(write(folder, files)).template.named_tokens == {"bos_token": "<s>", "eos_token": "<|end|>"}


def test_end_ids_come_from_every_file_and_defaults_from_one(folder):
    files = {
        "generation_config.json": {"eos_token_id": [7, 8], "temperature": 0.6, "top_k": 20, "top_p": None, "x": 1},
        "config.json": {
            "eos_token_id": 0,
            "top_p": 0.5,
            "time_step_limit": [0, float("inf")],
            "text_config": {"eos_token_id": 9, "max_position_embeddings": 4096},
        },
    }
    loaded = load_files(write(folder, files))
    assert loaded.end_ids == {0, 7, 8, 9, END}
    assert loaded.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert loaded.context_length == 4096


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, r"has no vocabulary .* --model"),
        ({"tokenizer.json": '{"model": '}, r"tokenizer.json is damaged .* download it again"),
        ({"tokenizer_config.json": "{,}"}, r"tokenizer_config.json is damaged .*line 1"),
        ({"config.json": []}, r"config.json is damaged"),
        ({"generation_config.json": {"eos_token_id": "two"}}, r"generation_config.json is damaged .*eos_token_id"),
        ({"chat_template.jinja": None}, r"has no chat template: .*--chat-template FILE .*`chat_template:`"),
        ({"chat_template.jinja": "\n{% if %}"}, r"does not parse at line 2"),
    ],
)
def test_a_fault_in_a_file_is_one_line(folder, files, message):
    with pytest.raises(SetupError, match=message) as caught:
        load_files(write(folder, files))
    assert "\n" not in str(caught.value)


def test_a_missing_template_file_is_not_passed_over(folder):
    with pytest.raises(SetupError, match=r"cannot read .*typo.jinja \(No such file"):
        load_files(str(folder), chat_template=folder / "typo.jinja")


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    folder = write_folder(tmp_path, "{{ messages }}", [])
    listed = {"50259": {"content": "</think>"}, "50258": {"content": "<think>"}}
    config = {"added_tokens_decoder": listed, "additional_special_tokens": ["<|end|>", "<|more|>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    vocabulary = load_files(str(folder)).vocabulary
    assert vocabulary.tokenizer.encode("<|end|><think></think><|more|>") == [50257, 50258, 50259, 50260]
