"""The rows of the table: what is measured, on whom, and what tokenweir has to reach."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.speed import measures
from benchmarks.speed.gateways import Relay, Smg, Tokenweir
from benchmarks.speed.rig import Rig
from benchmarks.speed.team import LIMITED_KEY, UNLIMITED_KEY
from benchmarks.speed.upstream.engine import Wire
from benchmarks.speed.upstream.grpc import VllmGrpc
from benchmarks.speed.upstream.sglang import Sglang
from benchmarks.speed.upstream.vllm import Vllm

Measure = Callable[[Rig], Awaitable[float]]
Wires = dict[str, Wire]  # the gateways that take part in a row, by name, and the upstream that each gets


def _over_http(wire: Wire) -> Wires:
    return {Tokenweir.name: wire, Relay.name: wire}


VLLM_HTTP = _over_http(Vllm())
TOKENWEIR_ALONE: Wires = {Tokenweir.name: VLLM_HTTP[Tokenweir.name]}
VLLM = VLLM_HTTP | {Smg.name: VllmGrpc()}


@dataclass(frozen=True)
class Target:
    """The ratio that a row has to reach on a Python like the container's, and the one that it strives for."""

    must: float
    aim: float


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    title: str
    unit: str
    measure: Measure
    wires: Wires
    target: Target | None = None
    baseline: Measure | None = None  # with one, tokenweir is compared with itself and not with smg
    fresh_process: bool = False
    is_for_a_team: bool = False  # with keys, a Valkey and a second gateway
    turns: int = 1  # of each gateway in a round. The machine's speed changes by the second, so short turns alternate


def _tenfold_length(name: str, title: str, wires: Wires, target: Target | None = None) -> Row:
    short, long = (partial(measures.cost_at_length, tokens=tokens) for tokens in (1000, 10_000))
    return Row(name, f"{title}, replies of 1,000 → 10,000 tokens", "µs", long, wires, target, baseline=short)


def _limited_key(name: str, title: str, unit: str, measure: Callable[..., Awaitable[float]]) -> Row:
    return Row(
        name,
        f"{title}, a key with no limit → with all three, on Valkey",
        unit,
        partial(measure, key=LIMITED_KEY),
        TOKENWEIR_ALONE,
        baseline=partial(measure, key=UNLIMITED_KEY),
        is_for_a_team=True,
        turns=5,
    )


ROWS = (
    Row(
        "paced",
        "CPU per token, 128 streams at 50 tokens/s",
        "µs",
        measures.paced,
        VLLM,
        Target(must=1.1, aim=0.8),
        turns=3,
    ),
    Row("gap", "Gap between those tokens, at the 99th percentile", "ms", measures.gap, VLLM),
    Row(
        "burst-text",
        "CPU per token, unpaced, text only",
        "µs",
        partial(measures.burst, call=False),
        VLLM,
        Target(must=0.6, aim=0.3),
        turns=3,
    ),
    Row(
        "burst-call",
        "CPU per token, unpaced, with a long tool argument",
        "µs",
        partial(measures.burst, call=True),
        VLLM,
        Target(must=0.15, aim=0.06),
        turns=2,
    ),
    Row(
        "strict",
        "The same, a plain call → a strict one",
        "µs",
        partial(measures.burst, call=True, is_strict=True),
        VLLM_HTTP,
        Target(must=1.3, aim=1.0),
        baseline=partial(measures.burst, call=True),
        turns=2,
    ),
    Row(
        "ttft-short",
        "Time to first token, short prompt",
        "ms",
        measures.first_token,
        VLLM,
        Target(must=1.1, aim=0.8),
        turns=15,
    ),
    Row(
        "ttft-long",
        "Time to first token, next turn at 128k tokens",
        "ms",
        measures.first_token_of_next_turn,
        VLLM,
        Target(must=0.6, aim=0.3),
        turns=3,
    ),
    Row(
        "ttft-loop",
        "Time to first token, 128k tokens of a tool loop",
        "ms",
        partial(measures.first_token_in_a_loop, turns=128, tokens_each=1000),
        VLLM,
        Target(must=0.6, aim=0.3),
    ),
    Row(
        "recall",
        "First token per remembered turn, 30 → 300 turns",
        "µs",
        partial(measures.first_token_per_turn, turns=300),
        VLLM_HTTP,
        Target(must=1.2, aim=1.0),
        baseline=partial(measures.first_token_per_turn, turns=30),
    ),
    Row(
        "memory",
        "Memory per stream, 1,000 open at once",
        "KiB",
        measures.memory,
        VLLM,
        Target(must=0.5, aim=0.3),
        fresh_process=True,
    ),
    # Without smg: its cost grows with an argument's length, and this row would take it minutes.
    _tenfold_length("length", "CPU per token", VLLM_HTTP, Target(must=1.2, aim=1.0)),
    Row(
        "streams",
        "CPU per token, 128 → 1,280 streams",
        "µs",
        partial(measures.cost_at_streams, streams=1280),
        VLLM,
        Target(must=1.2, aim=1.0),
        baseline=partial(measures.cost_at_streams, streams=128),
        turns=2,
    ),
    _tenfold_length("sglang-incremental", "SGLang incremental", _over_http(Sglang(cumulative=False))),
    _tenfold_length("sglang-cumulative", "SGLang cumulative", _over_http(Sglang(cumulative=True))),
    _limited_key("limited-ttft", "Time to first token", "ms", measures.first_token_with_key),
    _limited_key("limited-cpu", "CPU per short request", "µs", measures.cost_of_request),
    Row(
        "two-gateways",
        "Carried at 50 tokens/s, by one gateway → by two",
        "streams",
        partial(measures.streams_carried, gateways=2),
        TOKENWEIR_ALONE,
        baseline=partial(measures.streams_carried, gateways=1),
        is_for_a_team=True,
    ),
)
