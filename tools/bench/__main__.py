"""Measure OpenLLM. Each benchmark prints a table and saves it as JSON. See docs/internals/benchmarks.md."""

import argparse
import pkgutil
import signal
import sys
import time
import urllib.error
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from openllm_core.exceptions import OpenLLMException
from tools.bench import report
from tools.bench.options import (
    CHECKPOINT_MODES,
    EMBEDDER,
    GGUF_TYPES,
    LARGE_MODEL,
    MEDIUM_MODEL,
    PEERS,
    SEEING,
    SMALL_MODEL,
    Options,
)
from tools.race import LOADS

ALL_MODES = ",".join(CHECKPOINT_MODES)


class Benchmark(NamedTuple):
    function: str
    """Imported only when it runs: a library that this process shares with the server would lower the server's PSS."""
    summary: str
    modes: str = "default"
    loads: str = "solo,crowd"
    model: str = SMALL_MODEL


BENCHMARKS = {
    "race": Benchmark("peers:race", "against other servers, over HTTP", ALL_MODES, ",".join(LOADS)),
    "image": Benchmark("images:image", "one image's first token, against llama-server", "default,int8", model=SEEING),
    "transformers": Benchmark("libraries:against_transformers", "against transformers' generate", loads="solo"),
    "openvino": Benchmark("libraries:against_openvino", "against OpenVINO GenAI", "default,int8", "solo,crowd,long"),
    "embeddings": Benchmark("embeddings:embeddings", "embedding and reranking", "default,int8", model=EMBEDDER),
    "vllm": Benchmark("vllm:vllm", "the vllm backend against vLLM's own server"),
    "ggml": Benchmark("backends:ggml", "the ggml backend against llama-server"),
    "ctranslate": Benchmark("backends:ctranslate", "the ctranslate backend against its library", "default,int8"),
    "keras": Benchmark("keras:keras", "the flax and tf backends against pt"),
    "draft": Benchmark("speculation:draft", "the gain from a draft model", model=LARGE_MODEL),
    "lookup": Benchmark("speculation:lookup", "prompt lookup's gain on editing, and its cost elsewhere"),
    "steered": Benchmark("speculation:steered_lookup", "the same for random weights, with steered replies", "int8"),
    "restart": Benchmark("disk_cache:restart", "the first token for a long prompt, from the disk cache", "int4"),
    "disk": Benchmark("disk_cache:writing", "the cost of writing the disk cache", "int8", "crowd,long"),
    "quality": Benchmark("quality:quality", "perplexity and KL divergence against float32", ALL_MODES),
    "limits": Benchmark("limits:limits", "the share of the memory's and the processor's speed that a step reaches"),
    "start": Benchmark("operation:start", "the time from a second start to the first answer"),
    "idle": Benchmark("operation:idle", "an idle server's memory and CPU (Linux only)"),
    "memory": Benchmark("first_start:memory", "the peak memory of packing and of serving (Linux only)"),
    "compile": Benchmark("first_start:compiling", "the seconds that a first start compiles"),
    "turns": Benchmark("operation:turns", "tokens computed again in a ten-turn chat"),
    "gap": Benchmark("operation:gap", "a stream's longest wait while a long prompt is read"),
    "behind": Benchmark("behind:behind", "a one-token chat's longest wait behind large requests for embeddings"),
    "image_gap": Benchmark("image_gap:image_gap", "a stream's longest wait while an image is read", model=SEEING),
    "refusals": Benchmark("refusals:refusals", "the time and memory that input past a cap takes (Linux only)"),
    "users": Benchmark("costs:users", "160 users against 16", loads="crowd"),
    "neighbour": Benchmark("costs:neighbour", "speed beside a busy process"),
    "adapters": Benchmark("costs:adapters", "the cost of four LoRAs in one batch", loads="crowd"),
    "load": Benchmark("catalog:load", "the time to load a model into a running server", "default,int8"),
    "together": Benchmark("catalog:together", "two busy models at once, against in turn", "int8", model=MEDIUM_MODEL),
    "show": Benchmark("forecasts:show", "the speed that `openllm show` estimates, against the server's", ALL_MODES),
    "batch": Benchmark("batches:batch", "`openllm batch` against the server", loads="crowd"),
    "structured": Benchmark("costs:structured", "the cost of a JSON schema"),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def picture_size(text: str) -> tuple[int, int]:
    width, _, height = text.partition("x")
    return positive(width), positive(height)


def existing(text: str) -> Path:
    # Not resolved: an environment's interpreter is a link, and works only under its own name.
    if not (path := Path(text).expanduser().absolute()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return names

    return parse


def add_flags(parser: argparse.ArgumentParser, benchmark: Benchmark) -> None:
    add = parser.add_argument
    add("--model", default=benchmark.model, help="a hub id or a folder")
    add(
        "--modes", type=some_of(GGUF_TYPES), default=benchmark.modes, help="our weights; a GGUF type is the peers' file"
    )
    add("--loads", type=some_of(LOADS), default=benchmark.loads, help="the loads of race.py, where they apply")
    add("--rounds", type=positive, default=3, help="results are medians over the rounds")
    add("--seed", default=str(time.time_ns()), help="picks the prompts")
    add("--max-requests", type=positive, help="shorten each load to so many requests")
    add("--max-tokens", type=positive, help="shorten each reply to so many tokens")
    add("--llama-bin", type=existing, help="race, image, quality, limits, ggml: the folder of llama.cpp's programs")
    add("--ik-bin", type=existing, help="race: the folder of ik_llama.cpp's llama-server")
    add("--ik-flags", default="-rtr -fa on", help="race: its flags, given as --ik-flags='...'")
    pairs = [f"{mode}:{peer}" for mode in GGUF_TYPES for peer in PEERS]
    add("--pairs", type=some_of(pairs), help="race: only these, in place of --modes, as in int8:ik,default:llama")
    add("--slot-tokens", type=positive, default=2560, help="race, ggml: the context of each llama-server slot")
    add("--gguf-dir", type=existing, help="the folder of MODEL-F16.gguf and kin")
    add("--vllm-python", type=existing, help="race, vllm: the interpreter of vLLM's environment")
    add("--openvino-python", type=existing, help="openvino: the interpreter of OpenVINO GenAI's environment")
    add("--image-size", type=picture_size, default="1600x1200", help="image, image_gap: its size, in pixels")
    add("--draft-model", default=SMALL_MODEL, help="draft: the model that guesses; together: the second model")
    add("--text", type=existing, help="quality: a file of ordinary prose")
    add("--windows", type=positive, default=40, help="quality: each reads 512 tokens and scores 255")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        sub.add_argument("--out", type=Path, default="bench-results", help="the folder of results")
        return sub

    for name, benchmark in BENCHMARKS.items():
        add_flags(command(name, benchmark.summary), benchmark)
    command("table", "print every saved result as one table")
    chart = command("chart", "draw a saved race as SVG")
    chart.add_argument("svg", type=Path, help="the file to write")
    chart.add_argument("--model", default=SMALL_MODEL, help="whose race")
    checkpoints = commands.add_parser("checkpoints", help="write random checkpoints of large models' widths")
    checkpoints.add_argument("folder", type=Path, help="each gets a folder of its own in this one")
    checkpoints.add_argument("names", nargs="*", help="only these, such as random-qwen3.5-0.6B")
    return parser


def result_path(out: Path, command: str, model: str) -> Path:
    return out / f"{command}-{Path(model).name}.json"


def measure(command: str, options: Options) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    try:
        measured: Iterator[report.Row] = pkgutil.resolve_name(f"tools.bench.{BENCHMARKS[command].function}")(options)
        for row in measured:
            rows.append(row)
            # After every row, so that a run that is cut short keeps what it measured.
            report.save(result_path(options.out, command, options.model), rows, options.seed)
    finally:
        if rows:
            report.print_table(rows)


def main() -> None:
    args = vars(make_parser().parse_args())
    command = args.pop("command")
    if command == "table":
        if not (paths := [path for name in BENCHMARKS for path in sorted(args["out"].glob(f"{name}-*.json"))]):
            raise SystemExit(f"{args['out']} holds no results. Run a benchmark first, or give --out.")
        report.print_table(row for path in paths for row in report.read(path))
    elif command == "chart":
        from tools.bench.chart import draw

        draw(report.read(result_path(args["out"], "race", args["model"])), Path(args["model"]).name, args["svg"])
    elif command == "checkpoints":
        from tools.bench.random_checkpoints import write_all

        write_all(args["folder"], args["names"])
    else:
        measure(command, Options(**args))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the servers.
    try:
        main()
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.url} answered {error.code}: {error.read()[:500].decode(errors='replace')}")
    except OpenLLMException as error:
        sys.exit(str(error))
