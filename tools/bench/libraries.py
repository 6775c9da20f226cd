"""Libraries in process, with no HTTP: transformers and OpenVINO GenAI against our `generate_batch`."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openllm import LLM
from tools.bench import servers
from tools.bench.laps import Contender, GenerateBatch, in_batches, lead, run_rounds
from tools.bench.options import GGUF_TYPES, Options, quantize_of
from tools.bench.report import Row
from tools.race import SAMPLING, WARM_UP


def against_transformers(options: Options) -> Iterator[Row]:
    rival = "transformers float32"
    theirs = transformers_library(options.model)
    for mode in options.modes:
        with our_library(options.model_for(mode), mode) as library, servers.ours(options, mode) as server:
            ours = {"generate_batch": library, "HTTP": server.lap}
            for load in options.loads:
                rounds = run_rounds({**ours, rival: theirs}, load, options)
                for way in ours:
                    name = f"{mode}, {load}, {way}: lead over transformers"
                    yield lead(name, rounds, way, [rival], at_least=3 if load == "solo" else None)


def against_openvino(options: Options) -> Iterator[Row]:
    if options.openvino_python is None:
        raise SystemExit("Give the interpreter of an environment that has openvino-genai, with --openvino-python.")
    for mode in options.modes:
        ours, rival = f"OpenLLM {mode}", f"OpenVINO {GGUF_TYPES[mode]}"
        with (
            openvino_library(options.openvino_python, options.gguf(mode)) as theirs,
            our_library(options.model_for(mode), mode) as library,
        ):
            for load in options.loads:
                rounds = run_rounds({ours: library, rival: theirs}, load, options)
                name = f"{mode}, {load}, generate_batch: lead over OpenVINO GenAI"
                yield lead(name, rounds, ours, [rival], at_least=1 if mode == "int8" else None)


def warmed_up(generate: GenerateBatch) -> Contender:
    contender = in_batches(generate)
    contender(WARM_UP, "warm-up")
    return contender


@contextmanager
def our_library(model: str, mode: str) -> Iterator[Contender]:
    with LLM(model, quantize=quantize_of(mode)) as llm:

        def generate(prompts: list[str], num_tokens: int) -> int:
            results = llm.generate_batch(prompts, max_new_tokens=num_tokens, ignore_eos=True, **SAMPLING)
            return sum(len(result.outputs[0].token_ids) for result in results)

        yield warmed_up(generate)


def transformers_library(model_id: str) -> Contender:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype="float32")

    def generate(prompts: list[str], num_tokens: int) -> int:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        return int(model.generate(**inputs, **lengths, do_sample=True, **SAMPLING).numel() - inputs.input_ids.numel())

    return warmed_up(generate)


@contextmanager
def openvino_library(python: Path, gguf: Path) -> Iterator[Contender]:
    command = [str(python), "-I", str(Path(__file__).with_name("openvino_worker.py")), str(gguf)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def generate(prompts: list[str], num_tokens: int) -> int:
            request = {"prompts": prompts, "sampling": {"max_new_tokens": num_tokens, **SAMPLING}}
            print(json.dumps(request), file=worker.stdin, flush=True)
            # The library logs to the same stream.
            for line in worker.stdout or ():
                if line.startswith("made "):
                    return int(line.split()[1])
            raise SystemExit("OpenVINO GenAI stopped. Its reason is above.")

        yield warmed_up(generate)
