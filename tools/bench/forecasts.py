"""What `openllm show` foretells, against what a server then does."""

import statistics
from collections.abc import Iterator

from openllm.forecast.forecast import forecast
from tools.bench import servers
from tools.bench.options import Options, quantize_of
from tools.bench.report import Row


def show(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        (choice, *_) = forecast(options.model_for(mode), quantize=quantize_of(mode), device="cpu").choices
        with servers.ours(options, mode, "--no-prompt-lookup") as server:
            laps = [server.lap(options.load("solo"), f"{options.seed} {number}") for number in range(options.rounds)]
        # The estimate is of writing, so the time of the prompt is taken out.
        num_tokens = options.load("solo").new_tokens
        speeds = [(num_tokens - 1) / (num_tokens / lap.tokens_per_s - lap.first_token_s) for lap in laps]
        figures = {"estimated": choice.tokens_per_s or 0, "measured": statistics.median(speeds)}
        name = f"{options.model_name}, {mode}: the estimated tokens/s over the measured"
        yield Row(name, figures["estimated"] / figures["measured"], figures=figures)
