"""Whether a trainer's forward pass over each sample gives the logprobs that the gateway recorded.

`play` runs a tool loop and a follow-up through the gateway, and writes the samples. `compare` needs only torch,
transformers and typer, so it can run in a trainer's own environment, after the server has been stopped.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False, help=__doc__)

SYSTEM = "You are terse. Think for one sentence only."
QUESTION = "What is the weather in Oslo? Use the tool."
FOLLOW_UP = "Do I need a coat?"


@app.command()
def play(
    url: Annotated[str, Argument(help="The model server.")],
    tokenizer: Annotated[str | None, Option(help="A hub id or folder, if the server does not name one.")] = None,
    budget: Annotated[int, Option(help="The most tokens of reasoning in a turn.")] = 40,
):
    """Write the samples of one episode to standard output. The client drops reasoning, and asks for no logprobs."""
    from tests.support.chat import CHAT
    from tests.support.chat_model import WEATHER
    from tests.support.gateway import COMMAND, gateway_command, wait_until

    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    body = {"messages": messages, "tools": [WEATHER], "seed": 1, "temperature": 1}
    body |= {"thinking_token_budget": budget, "max_tokens": budget + 40}
    model = {"upstreams": [{"url": url}], "tokenizer": tokenizer}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "records.jsonl")
        with gateway_command(model, records_file=file, record_logprobs=True) as client:

            def take_turn(**fields):
                answer = client.post(CHAT, json=body | fields, timeout=3600).raise_for_status().json()
                message = answer["choices"][0]["message"]
                message.pop("reasoning_content", None)
                messages.append(message)
                for call in message.get("tool_calls", ()):
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "4 degrees, rain."})

            take_turn(tool_choice="required")
            take_turn()
            messages.append({"role": "user", "content": FOLLOW_UP})
            take_turn()
            wait_until(lambda: file.read_text().count("\n") == 3)
        subprocess.run([COMMAND, "episodes", file], check=True)


@app.command()
def compare(
    model: Annotated[str, Argument(help="The hub id or folder of the weights.")],
    samples: Annotated[Path, Argument(help="What `play` or `tokenweir episodes` wrote.")],
):
    """Print how far the recorded logprobs are from those of a forward pass in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    print("| Sample | Replies | Ids | Trained on | Median gap | Mean gap | Largest gap | Mean gap, if off by one |")
    print("|---|---|---|---|---|---|---|---|")
    for number, line in enumerate(samples.read_text().splitlines(), 1):
        sample = json.loads(line)
        ids = torch.tensor(sample["ids"])
        trained = torch.tensor(sample["mask"]).nonzero()[:, 0]
        with torch.inference_mode():  # the logits at one position are those of the next id
            logits = network(ids[None], logits_to_keep=trained - 1).logits[0]
        computed = logits.log_softmax(-1).gather(1, ids[trained, None])[:, 0]
        recorded = torch.tensor(sample["logprobs"])[trained]
        gaps = (computed - recorded).abs().tolist()
        shifted = (computed[1:] - recorded[:-1]).abs().tolist()  # what a fault in the alignment would look like
        counts = [number, len(sample["request_ids"]), len(ids), len(trained)]
        figures = [f"{gap:.2g}" for gap in (median(gaps), mean(gaps), max(gaps), mean(shifted))]
        print("|", " | ".join(map(str, counts + figures)), "|", flush=True)


if __name__ == "__main__":
    app()
