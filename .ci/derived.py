"""Count the corpus's templates whose round trips all pass with the built-in formats switched off."""

# ruff: noqa: E402
import json
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.support.models import vocabulary_with
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import fold
from tokenweir.decoding.format import Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.formats.choice import recognise
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.message_format import parse_object

CORPUS = ROOT / "../shared/formats"
REQUIRED = 30


def model_files(entry):
    vocabulary = vocabulary_with(*entry["added_tokens"])
    named_tokens = {name: entry[name] for name in ("bos_token", "eos_token") if entry[name]}
    template = ChatTemplate((CORPUS / entry["file"]).read_bytes().decode(), named_tokens)
    end_ids = frozenset(vocabulary.controls_by_text[token].id for token in entry["end_tokens"])
    return ModelFiles(vocabulary, template, end_ids)


def passes(case, grammar, end_ids):
    start = Start.after(case["prompt"], grammar.format)
    decoder = Decoder(grammar, start, tools=case["request"].get("tools") or (), end_ids=end_ids)
    ids = grammar.vocabulary.tokenizer.encode(case["output"] + case["end"])
    turn = fold([event for token in ids for event in decoder.feed(token)])
    got = {
        "content": (turn.text.strip() if "edge_whitespace" in case.get("notes", ()) else turn.text) or None,
        "reasoning_content": turn.reasoning or None,
        "tool_calls": [{"name": call.name, "arguments": parse_object(call.arguments)} for call in turn.calls],
        "finish_reason": decoder.finish_reason,
    }
    return json.dumps(got, sort_keys=True) == json.dumps(case["expect"], sort_keys=True)


def failures(entry, cases):
    files = model_files(entry)
    found = recognise(files, probe_capabilities(files.template), use_builtins=False)
    grammar = Grammar(found.format, files.vocabulary)
    return [case["id"] for case in cases if not passes(case, grammar, files.end_ids | found.end_ids)]


def main():
    index = json.loads((CORPUS / "index.json").read_bytes())
    cases = [json.loads(line) for line in (CORPUS / "roundtrip.jsonl").read_bytes().splitlines()]
    names = sorted({case["template"] for case in cases if case["expect"]["tool_calls"]})
    failed = [failures(index[name], [case for case in cases if case["template"] == name]) for name in names]
    for ids in filter(None, failed):
        print("failed:", *ids)
    derived = failed.count([])
    lengths = [len(path.read_bytes().splitlines()) for path in (ROOT / "app/tokenweir/formats/builtin").iterdir()]
    print(f"derived: {derived} of {len(names)} templates with calls pass all their round trips")
    print(f"built in: {len(lengths)} formats, with a median of {statistics.median(lengths):g} lines")
    return 0 if derived >= REQUIRED else 1


if __name__ == "__main__":
    sys.exit(main())
