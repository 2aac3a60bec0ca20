from pathlib import Path

import pytest

from tokenweir.config import DEFAULT_MODEL, ModelConfig, ServerConfig, UpstreamConfig
from tokenweir.config_source import load_config
from tokenweir.errors import SetupError

ROOT = Path(__file__).parent.parent


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return load_config(tmp_path / "config.yaml", flags)

    return load


def test_an_empty_file_serves_the_default_model(load):
    config = load("server:\nmodels:\n")
    assert (config.server.port, config.models[0].tokenizer) == (8400, DEFAULT_MODEL)


def test_flags_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_PORT", "2")
    monkeypatch.setenv("TOKENWEIR_HOST", "environment")
    server = load("server: {host: file, port: 1, max_streams: 7}", host="flag", port=None).server
    assert (server.host, server.port, server.max_streams) == ("flag", 2, 7)


@pytest.mark.parametrize("keys", ["a,b", " a , b ", '["a", "b"]'])
def test_a_list_in_the_environment_can_be_written_either_way(load, monkeypatch, keys):
    monkeypatch.setenv("TOKENWEIR_API_KEYS", keys)
    assert load("").server.api_keys == ["a", "b"]


def test_a_file_as_people_type_it(load, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "secret\n")
    (tmp_path / "folder").mkdir()
    lines = [
        "\ufeffserver:",
        '  port: "8401"',
        "  api_keys: [12345]",
        "models:",
        "  - name: 3.10",
        "    tokenizer: folder",
        "    revision: 0123456",
        "    chat_template: mine.jinja",
        "    upstreams:",
        "      - {url: 'gpu:8000/base/v1/', api_key: '${KEY}', model: null}",
    ]
    config = load("\r\n".join(lines))
    model, upstream = config.models[0], config.models[0].upstreams[0]
    assert (config.server.port, config.server.api_keys) == (8401, ["12345"])
    assert (model.name, model.revision) == ("3.10", "0123456")
    assert (model.tokenizer, model.chat_template) == (str(tmp_path / "folder"), tmp_path / "mine.jinja")
    assert (upstream.url, upstream.api_key) == ("http://gpu:8000/base", "secret")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("server: {prot: 1}", "unknown key `server.prot`: did you mean `port`?"),
        (
            "models: [{upstreams: [{url: a, colour: red}]}]",
            "unknown key `models[0].upstreams[0].colour`: the keys there",
        ),
        ("server: {api_key: }", "unknown key `server.api_key`"),
        ("server: {port: high}", "`server.port`: Input should be a valid integer"),
        ("server:\n  port: 1\n  port: 2", "line 3 is not valid YAML: the key 'port' is there twice"),
        ("server:\n\tport: 1", "line 2 is not valid YAML"),
        ("- a list", "should hold the keys `server` and `models`"),
        ("models: [{name: a}]", "`models[0]`: it needs `upstreams`"),
        ("models: [{name: a, tokenizer: x}, {name: a, tokenizer: y}]", "two models are named 'a'"),
        ("models: [{upstreams: [{url: 'ftp://a'}]}]", "it should look like http://host:8000"),
        ("models: [{tokenizer: a, format: {extends: hermes, call: {}}}]", "unknown field `call`"),
        ("models: [{tokenizer: '${NOT_SET_ANYWHERE}'}]", "'NOT_SET_ANYWHERE', which is not set"),
        ("server: {api_keys: ['']}", "`server.api_keys[0]`"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, text, message):
    with pytest.raises(SetupError) as raised:
        load(text)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_the_example_loads_as_it_is():
    assert [model.name for model in load_config(ROOT / "config.yaml").models] == ["smollm2", "qwen3", None]


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    names = [name for section in (ServerConfig, ModelConfig, UpstreamConfig) for name in section.model_fields]
    assert [name for name in names if f"| `{name}` |" not in manual] == []


def test_a_listed_key_stays_as_written_and_a_broken_list_is_not_shown(load, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_API_KEYS", "[0123, 1_000]")
    assert load("").server.api_keys == ["0123", "1_000"]
    monkeypatch.setenv("TOKENWEIR_API_KEYS", "[sekret")
    with pytest.raises(SetupError, match="is not a list") as caught:
        load("")
    assert "sekret" not in str(caught.value)


def test_a_templates_number_stays_a_number(load):
    (model,) = load("models: [{tokenizer: a, chat_template_kwargs: {share: 0.50}}]").models
    assert model.chat_template_kwargs == {"share": 0.5}


@pytest.mark.parametrize("word", ["off", "none", "None", "false", "no", "NO", "0", "disabled", "'null'", "' off '"])
def test_a_word_for_off_never_names_a_file(load, monkeypatch, word):
    written = load(f"server: {{store: {word}, records_file: {word}}}").server
    monkeypatch.setenv("TOKENWEIR_STORE", word.strip("'"))
    monkeypatch.setenv("TOKENWEIR_RECORDS_FILE", word.strip("'"))
    for server in (written, load("").server):
        assert server.store == "off"
        assert server.records_file is None


@pytest.mark.parametrize("word", ["true", "on", "1", "Memory", ":memory:"])
def test_a_word_for_on_never_names_a_file(load, monkeypatch, word):
    monkeypatch.setenv("TOKENWEIR_STORE", word)
    assert load("").server.store == "memory"


def test_records_need_a_path_and_a_path_may_have_any_name(load, monkeypatch, tmp_path):
    assert load("server: {store: ./none}").server.store == str(tmp_path / "none")
    monkeypatch.setenv("TOKENWEIR_RECORDS_FILE", "true")
    with pytest.raises(SetupError, match="it should be a file's path"):
        load("")


@pytest.mark.parametrize(
    ("text", "variable", "value", "named"),
    [
        ("", "TOKENWEIR_API_KEYS", "", "TOKENWEIR_API_KEYS is empty"),
        ("", "TOKENWEIR_API_KEY_FILE", "", "TOKENWEIR_API_KEY_FILE is empty"),
        ("", "TOKENWEIR_API_KEY", "sekret", "did you mean TOKENWEIR_API_KEYS"),
        ("", "TOKENWEIR_API_KEYS", "sekret,${MINE}", "MINE"),
        ("", "TOKENWEIR_API_KEYS", "sekret,$MINE", "MINE"),
        ("", "TOKENWEIR_API_KEYS", "$(MINE)", "MINE"),
        ("", "TOKENWEIR_STORE", "${MINE}", "MINE"),
        ("server: {api_keys: '${MINE}'}", "MINE", "", "'MINE', which is empty"),
        ("server: {api_keys: [{name: a, key: 'sk-${MINE}'}]}", "MINE", " ", "'MINE', which is empty"),
        ("server: {api_keys: ['${MINE:-sekret}']}", "MINE", "sekret", "MINE"),
        ("server: {api_keys: ['${{ secrets.MINE }}']}", "MINE", "sekret", "MINE"),
        ("server: {api_keys: [$MINE]}", "MINE", "sekret", "MINE"),
        ("server: {api_keys: ['${MINE}']}", "MINE", "${OTHER}", "OTHER"),
        ("models: [{upstreams: [{url: a, api_key: '${MINE'}]}]", "MINE", "sekret", "MINE"),
    ],
)
def test_a_variable_that_is_empty_misspelt_or_not_expanded_is_named(load, monkeypatch, text, variable, value, named):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SetupError, match=named) as raised:
        load(text)
    assert "sekret" not in str(raised.value)


def test_a_dollar_in_a_key_or_in_a_templates_text_stays(load, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_API_KEY", "a client's own")
    config = load("server: {api_keys: [pa$WORD, $2b$x]}\nmodels: [{tokenizer: a, chat_template_kwargs: {a: '${b.c}'}}]")
    assert config.server.api_keys == ["pa$WORD", "$2b$x"]
    assert config.models[0].chat_template_kwargs == {"a": "${b.c}"}
