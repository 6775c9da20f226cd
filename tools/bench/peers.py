"""The race over HTTP: each of our modes against the better of llama-server and vLLM."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from tools.bench import servers
from tools.bench.laps import Contender, Round, lead, run_round
from tools.bench.options import GGUF_TYPES, LARGE_MODEL, SMALL_MODEL, Options
from tools.bench.report import Row

TARGETS = {
    SMALL_MODEL: {
        "default": {"solo": 1.25, "crowd": 1.5, "rag": 1.4, "long": 1.15},
        "int8": {"solo": 1.35, "crowd": 2.0, "rag": 1.8, "long": 1.5},
        "int4": {"solo": 1.1, "crowd": 1.6, "rag": 1.8, "long": 1.5},
    },
    LARGE_MODEL: {"default": {"solo": 1.0}, "int8": {"solo": 1.3}, "int4": {"solo": 1.1}},
}
HOPELESS = 0.7
"""A peer below this share of another peer's speed cannot be the better one, so it sits out a load's later rounds."""


def race(options: Options) -> Iterator[Row]:
    with ExitStack() as stack:
        contenders, rivals = start_all(options, stack)
        for load in options.loads:
            rounds: list[Round] = []
            running = contenders
            for n in range(options.rounds):
                rounds.append(run_round(running, options.load(load), f"{options.seed} {load} {n}"))
                names = still_in_the_race(rounds[0], rivals)
                running = {name: contender for name, contender in contenders.items() if name in names}
            for mode in options.modes:
                ours, target = f"OpenLLM {mode}", TARGETS.get(options.model, {}).get(mode, {}).get(load)
                row = lead(f"{options.model_name}, {mode}, {load}: lead", rounds, ours, rivals[ours], target)
                row.details["load"] = load
                yield row


def start_all(options: Options, stack: ExitStack) -> tuple[dict[str, Contender], dict[str, list[str]]]:
    """Return every server by name, and the peers that each of ours is compared with."""
    if not (options.llama_bin or options.vllm_python):
        raise SystemExit("A race needs a peer: give --llama-bin with --gguf-dir, or --vllm-python, or both.")
    ggufs = {mode: options.gguf(mode) for mode in options.modes if options.llama_bin}
    num_users = max(options.load(name).users for name in options.loads)
    contenders: dict[str, Contender] = {}
    rivals: dict[str, list[str]] = {}
    for mode in options.modes:
        ours, llama = f"OpenLLM {mode}", f"llama-server {GGUF_TYPES[mode]}"
        contenders[ours] = stack.enter_context(servers.ours(options, mode)).lap
        rivals[ours] = []
        if options.llama_bin:
            contenders[llama] = stack.enter_context(servers.llama(options.llama_bin, ggufs[mode], num_users)).lap
            rivals[ours].append(llama)
    if options.vllm_python:
        contenders["vLLM"] = stack.enter_context(servers.vllm(options.vllm_python, options.model)).lap
        for peers in rivals.values():
            peers.append("vLLM")
    return contenders, rivals


def still_in_the_race(first_round: Round, rivals: Mapping[str, Sequence[str]]) -> set[str]:
    names = set(rivals)
    for peers in rivals.values():
        best = max(first_round[peer].tokens_per_s for peer in peers)
        names.update(peer for peer in peers if first_round[peer].tokens_per_s >= HOPELESS * best)
    return names
