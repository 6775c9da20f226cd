"""How much of its speed the server keeps with adapters, with a schema, with 160 users and beside a busy process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tools import race
from tools.bench import servers
from tools.bench.laps import Contender, lead, run_rounds
from tools.bench.options import Options
from tools.bench.report import Row

NUM_ADAPTERS = 4
LORA_RANK = 16
NUM_USERS = 160
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
# Too long to finish, so that both sides make the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 32}


def kept(what: str, burdened: Contender, free: Contender, options: Options, at_least: float | None) -> Iterator[Row]:
    for load in options.loads:
        rounds = run_rounds({"with": burdened, "without": free}, load, options)
        yield lead(f"{load}: speed kept with {what}", rounds, "with", ["without"], at_least)


def with_variants(server: servers.Server, variants: list[race.Json]) -> Contender:
    contender = partial(race.run, server.url, variants=variants)
    contender(race.WARM_UP._replace(requests=len(variants)), "warm-up of the variants")
    return contender


def adapters(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        paths = save_random_loras(options.model, Path(folder))
        flags = [f"--adapter-id={path}:{path.name}" for path in paths]
        for mode in options.modes:
            with servers.ours(options, mode, *flags) as adapted, servers.ours(options, mode) as base:
                mixed = with_variants(adapted, [{"model": path.name} for path in paths])
                what = f"{NUM_ADAPTERS} LoRAs of rank {LORA_RANK} on every linear layer ({mode})"
                yield from kept(what, mixed, base.lap, options, at_least=0.75)


def save_random_loras(model_id: str, folder: Path) -> list[Path]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    paths = [folder / f"lora{n}" for n in range(NUM_ADAPTERS)]
    for path in paths:
        # Both matrices are random, and the small alpha keeps the model writing language.
        config = LoraConfig(r=LORA_RANK, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_id), config)
        model.save_pretrained(str(path), save_embedding_layers=False)
    return paths


def structured(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        # Lookup would gain on the repeated keys and hide the cost. Two servers share no prefix cache.
        with (
            servers.ours(options, mode, "--no-prompt-lookup") as bound,
            servers.ours(options, mode, "--no-prompt-lookup") as free,
        ):
            constrained = with_variants(bound, [{"structured_outputs": {"json": SCHEMA}}])
            yield from kept(f"a JSON schema ({mode})", constrained, free.lap, options, at_least=0.9)


def users(options: Options) -> Iterator[Row]:
    def thronged(server: servers.Server, load: race.Load, seed: str) -> race.Lap:
        return server.lap(options.shortened(load._replace(users=NUM_USERS, requests=NUM_USERS)), f"{seed} throng")

    for mode in options.modes:
        with servers.ours(options, mode) as server:
            yield from kept(f"{NUM_USERS} users ({mode})", partial(thronged, server), server.lap, options, at_least=0.9)


def neighbour(options: Options) -> Iterator[Row]:
    def disturbed(server: servers.Server, load: race.Load, seed: str) -> race.Lap:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return server.lap(load, f"{seed} disturbed")
            finally:
                busy.kill()

    for mode in options.modes:
        with servers.ours(options, mode) as server:
            what = f"another process busy on one core ({mode})"
            yield from kept(what, partial(disturbed, server), server.lap, options, at_least=None)
