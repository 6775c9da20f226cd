"""The race over HTTP: each of our modes against llama-server, ik_llama.cpp and vLLM."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import PurePath

from tools.bench import servers
from tools.bench.laps import Contender, Round, lead, run_round
from tools.bench.options import DENSE, FILE_MODES, GGUF_TYPES, HYBRID, LARGE_MODEL, MIXTURE, SMALL_MODEL, Options
from tools.bench.report import Row

TARGETS = {
    SMALL_MODEL: {
        "default": {"solo": 1.25, "crowd": 1.5, "rag": 1.4, "long": 1.15},
        "int8": {"solo": 1.35, "crowd": 2.0, "rag": 1.8, "long": 1.5},
        "int4": {"solo": 1.1, "crowd": 1.6, "rag": 1.8, "long": 1.5},
        "Q8_0": {"solo": 1.05, "crowd": 2.0, "long": 1.9},
    },
    LARGE_MODEL: {"default": {"solo": 1.0}, "int8": {"solo": 1.3}, "int4": {"solo": 1.1}},
}
"""Over the best peer."""
_ON_Q4_K_M = {
    ("Q4_K_M", "llama-server Q4_K_M"): {"solo": 1.3, "crowd": 1.8, "long": 1.6},
    ("Q4_K_M", "ik_llama.cpp Q4_K_M"): {"solo": 1.1, "crowd": 1.1, "long": 1.15},
}
PEER_TARGETS = {
    PurePath(DENSE).name: _ON_Q4_K_M,
    HYBRID: {("int8", "llama-server Q8_0"): {"solo": 1.3, "crowd": 2.0, "rag": 4.0, "long": 2.0}},
    PurePath(MIXTURE).name: {
        **_ON_Q4_K_M,
        ("int8", "llama-server Q8_0"): {"solo": 1.4, "crowd": 2.0, "rag": 3.0, "long": 2.0},
        ("int8", "ik_llama.cpp Q8_0"): {"solo": 1.0, "crowd": 1.1, "rag": 1.5, "long": 1.1},
        ("default", "llama-server F16"): {"solo": 1.05, "crowd": 1.5, "rag": 3.0, "long": 1.5},
    },
}
"""By the model's name, over one peer, with prompt lookup off."""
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
                if options.model_name not in PEER_TARGETS:
                    names = still_in_the_race(rounds[0], rivals)
                    running = {name: contender for name, contender in contenders.items() if name in names}
            for ours, peers in rivals.items():
                for row in leads(options.model, load, rounds, ours, peers):
                    row.details["load"] = load
                    yield row


def leads(model: str, load: str, rounds: Sequence[Round], ours: str, peers: Sequence[str]) -> Iterator[Row]:
    """Over the best peer of each round, and over each peer in the rounds that it ran."""
    mode = ours.removeprefix("OpenLLM ")
    name = f"{PurePath(model).name}, {mode}, {load}: lead"
    if PurePath(model).name not in PEER_TARGETS:
        yield lead(name, rounds, ours, peers, TARGETS.get(model, {}).get(mode, {}).get(load))
    for peer in peers:
        own = [laps for laps in rounds if peer in laps]
        ratios = [laps[ours].tokens_per_s / laps[peer].tokens_per_s for laps in own]
        target = PEER_TARGETS.get(PurePath(model).name, {}).get((mode, peer), {}).get(load)
        yield lead(f"{name} over {peer} ({min(ratios):.2f} to {max(ratios):.2f})", own, ours, [peer], target)


def start_all(options: Options, stack: ExitStack) -> tuple[dict[str, Contender], dict[str, list[str]]]:
    """Return every server by name, and the peers that each of ours is compared with."""
    given = {"llama": options.llama_bin, "ik": options.ik_bin, "vllm": options.vllm_python}
    paths = {peer: path for peer, path in given.items() if path}
    pairs = [pair.split(":") for pair in options.pairs or (f"{m}:{peer}" for m in options.modes for peer in paths)]
    if not pairs or any(peer not in paths for _, peer in pairs):
        raise SystemExit("A race needs its peers: give --llama-bin or --ik-bin with --gguf-dir, or --vllm-python.")
    num_users = max(options.load(name).users for name in options.loads)
    starts = {}
    rivals: dict[str, list[str]] = {}
    for mode, peer in pairs:
        our_flags = ["--no-prompt-lookup"] if options.model_name in PEER_TARGETS or mode in FILE_MODES else []
        starts[f"OpenLLM {mode}"] = servers.ours(options, mode, *our_flags)
        if peer == "vllm":
            name, start = "vLLM", servers.vllm(paths[peer], options.model)
        else:
            ik_flags = [*shlex.split(options.ik_flags), "--log-disable"]  # Or it writes into the working folder.
            program, flags = ("ik_llama.cpp", ik_flags) if peer == "ik" else ("llama-server", [])
            name = f"{program} {GGUF_TYPES[mode]}"
            start = servers.llama(paths[peer], options.gguf(mode), num_users, options.slot_tokens, *flags)
        starts[name] = start
        rivals.setdefault(f"OpenLLM {mode}", []).append(name)
    return {name: stack.enter_context(start).lap for name, start in starts.items()}, rivals


def still_in_the_race(first_round: Round, rivals: Mapping[str, Sequence[str]]) -> set[str]:
    names = set(rivals)
    for peers in rivals.values():
        best = max(first_round[peer].tokens_per_s for peer in peers)
        names.update(peer for peer in peers if first_round[peer].tokens_per_s >= HOPELESS * best)
    return names
