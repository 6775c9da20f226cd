"""How long a running stream waits for a token while another request's image is encoded and read."""

from collections.abc import Iterator
from functools import partial

from tools.bench import servers
from tools.bench.images import ask, new_picture
from tools.bench.operation import longest_wait
from tools.bench.options import Options
from tools.bench.report import Row


def image_gap(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        pictures = [new_picture(options.image_size, f"{options.seed} gap {n}") for n in range(options.rounds)]
        with servers.ours(options, mode) as server:
            rounds = [longest_wait(server, partial(ask, server.url, picture)) for picture in pictures]
        gaps, answers = zip(*rounds, strict=True)
        yield Row(
            f"{options.model_name}, {mode}: a stream's longest wait in seconds while an image is read",
            max(gaps),
            at_most=1,
            figures={"prompt tokens": answers[0].prompt_tokens, "image's seconds": max(a.seconds for a in answers)},
            details={"seconds": gaps},
        )
