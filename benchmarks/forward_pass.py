"""Whether a trainer's forward pass over each sample gives the logprobs that the gateway recorded.

`play` runs a tool loop and a follow-up through the gateway, and writes the samples. `compare` needs only torch,
transformers and typer, so it can run in a trainer's own environment, after the server has been stopped.
"""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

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


def as_q8_0(values):
    """Rounded as llama.cpp rounds weights and activations: to 8 bits, with one scale for each block of 32."""
    blocks = values.reshape(-1, 32)
    scale = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (blocks / scale).round_().mul_(scale.half()).reshape(values.shape)


ROUNDINGS = {"q8_0": as_q8_0, "bfloat16": lambda values: values.bfloat16().float()}


def logprobs_of(network, ids, positions, rounded=lambda values: values):
    """One pass in float32. Each weight is widened only while it is used, which halves the memory."""
    import torch

    def linear(layer, values):
        product = torch.nn.functional.linear(rounded(values), rounded(layer.weight.float()))
        if layer.bias is None:
            return product
        return product + layer.bias

    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(linear, layer)
    with torch.inference_mode():
        embedded = network.get_input_embeddings()(ids[None]).float()
        # The logits at one position are those of the next id.
        logits = network(inputs_embeds=embedded, logits_to_keep=positions - 1).logits[0]
    return logits.log_softmax(-1).gather(1, ids[positions, None])[:, 0]


def print_gaps(label, ours, theirs):
    gaps = (ours - theirs).abs()
    print(f"| {label} | {gaps.median():.2g} | {gaps.mean():.2g} | {gaps.max():.2g} |", flush=True)


@app.command()
def compare(
    model: Annotated[str, Argument(help="The hub id or folder of the weights.")],
    samples: Annotated[Path, Argument(help="What `play` or `tokenweir episodes` wrote.")],
    rounding: Annotated[Literal["q8_0", "bfloat16"], Option(help="The server's precision.")] = "q8_0",
):
    """Print how far the recorded logprobs are from a forward pass, and how far rounding alone moves that pass."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    for line in samples.read_text().splitlines():
        sample = json.loads(line)
        ids = torch.tensor(sample["ids"])
        trained = torch.tensor(sample["mask"]).nonzero()[:, 0]
        recorded = torch.tensor(sample["logprobs"])[trained]
        print(f"\n{len(sample['request_ids'])} replies, {len(ids)} ids, {len(trained)} trained on\n")
        print("| The forward pass, against | Median gap | Mean gap | Largest gap |\n|---|---|---|---|")
        computed = logprobs_of(network, ids, trained)
        print_gaps("The recorded logprobs", computed, recorded)
        print_gaps("The recorded logprobs, shifted by one id", computed[1:], recorded[:-1])
        print_gaps(f"Itself, rounded to {rounding}", computed, logprobs_of(network, ids, trained, ROUNDINGS[rounding]))


if __name__ == "__main__":
    app()
