"""What our server costs over the engine underneath: ggml against llama-server, ctranslate against its library."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace

from openllm import LLM
from openllm.machine.cpus import usable_cpus
from openllm_core.imports import import_optional
from tools.bench import servers
from tools.bench.laps import Contender, lead, run_rounds
from tools.bench.libraries import warmed_up
from tools.bench.options import GGUF_TYPES, Options
from tools.bench.report import Row
from tools.race import SAMPLING

COMPUTE_TYPES = {"default": "float32", "int8": "int8"}


def ggml(options: Options) -> Iterator[Row]:
    if options.llama_bin is None:
        raise SystemExit("This needs llama-server: give --llama-bin with --gguf-dir.")
    num_users = max(options.load(name).users for name in options.loads)
    for mode in options.modes:
        gguf, ours, rival = options.gguf(mode), "OpenLLM ggml", "llama-server"
        with (
            servers.ours(replace(options, model=str(gguf)), "default", "--backend", "ggml") as server,
            servers.llama(options.llama_bin, gguf, num_users, options.slot_tokens) as peer,
        ):
            for load in options.loads:
                rounds = run_rounds({ours: server.lap, rival: peer.lap}, load, options)
                name = f"ggml, {GGUF_TYPES[mode]}, {load}: share of llama-server's speed"
                yield lead(name, rounds, ours, [rival], at_least=0.85)


def ctranslate(options: Options) -> Iterator[Row]:
    if not set(options.modes) <= set(COMPUTE_TYPES):
        raise SystemExit(f"CTranslate2 has no int4: choose --modes from {','.join(COMPUTE_TYPES)}.")
    for mode in options.modes:
        dtype, ours, rival = COMPUTE_TYPES[mode], "OpenLLM ctranslate", "CTranslate2"
        library = ctranslate_library(options.model, dtype)
        with servers.ours(options, "default", "--backend", "ctranslate", "--dtype", dtype) as server:
            for load in options.loads:
                rounds = run_rounds({ours: server.lap, rival: library}, load, options)
                name = f"ctranslate, {dtype}, {load}: share of the library's speed"
                yield lead(name, rounds, ours, [rival], at_least=0.8)


def ctranslate_library(model_id: str, compute_type: str) -> Contender:
    """As its own manual uses it: converted by its converter, given whole batches, with no callback."""
    ctranslate2, llm = import_optional("ctranslate2"), LLM(model_id)
    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(str(llm.ensure_pretrained_exists().path))
        converter.convert(folder, force=True)
        generator = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=usable_cpus())
    sampling = {f"sampling_{name.replace('_', '')}": value for name, value in SAMPLING.items()}

    def generate(prompts: list[str], num_tokens: int) -> int:
        tokens = [llm.tokenizer.convert_ids_to_tokens(llm.tokenize(prompt)) for prompt in prompts]
        results = generator.generate_batch(
            tokens, max_length=num_tokens, end_token=[], include_prompt_in_result=False, **sampling
        )
        return sum(len(result.sequences_ids[0]) for result in results)

    return warmed_up(generate)
