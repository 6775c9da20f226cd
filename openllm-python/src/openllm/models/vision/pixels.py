"""What the families' ways of preparing an image have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from openllm.models.config_values import POSITIVE, SIZE, SWITCH, Config, Kind, typed_values
from openllm.models.vision.description import TILES, Scaling
from openllm.models.vision.family import Fields
from openllm.models.vision.processor import PreparedImage
from openllm_core.exceptions import UnsupportedError

SIZES = Kind(Any, "anything")
"""Which sizes it may name depends on the family: see `named_sizes`."""

_FILTER = Kind(int, "one of Pillow's filters, from 0 to 5", lambda value: value in set(Resampling))
_MEAN = Kind(Any, "a number, or three", lambda value: all(np.isfinite(_by_colour(value))))
_DEVIATION = Kind(Any, "a number above 0, or three", lambda value: all(_by_colour(value) > 0))


def _by_colour(value: Any) -> NDArray[np.float64]:
    return np.broadcast_to(np.asarray(value, np.float64), 3)


def pixel_fields(resample: Resampling, *, mean: Any = 0.5, deviation: Any = 0.5, normalizes: bool = True) -> Fields:
    return {
        **dict.fromkeys(("do_resize", "do_rescale"), (SWITCH, True)),
        "resample": (_FILTER, resample),
        "rescale_factor": (POSITIVE, 1 / 255),
        "do_normalize": (SWITCH, normalizes),
        "image_mean": (_MEAN, mean),
        "image_std": (_DEVIATION, deviation),
    }


def read_scaling(config: Config) -> Scaling:
    factor = config["rescale_factor"] if config["do_rescale"] else 1
    given = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
    mean, deviation = map(_by_colour, given)
    return Scaling(tuple((factor / deviation).tolist()), tuple((-mean / deviation).tolist()))


def named_sizes(config: Config, field: str, *names: str) -> list[int]:
    """The values of a field such as `size`, which must have these and no others."""
    stored = config[field] if isinstance(config[field], dict) else {}
    if {name for name, value in stored.items() if value is not None} != set(names):
        raise UnsupportedError(f"it knows the image processor's {field} only as {' and '.join(names)}")
    sizes = typed_values(stored, dict.fromkeys(names, SIZE), config.file)
    return [sizes[name] for name in names]


def expect(config: Config, **values: object) -> None:
    for name, value in values.items():
        if config[name] != value:
            raise UnsupportedError(f"its images need {name} to be {value}, and {config.file.name} has {config[name]}")


def prepared(text: str, tiles: Iterable[Image]) -> PreparedImage:
    return PreparedImage(text, {TILES: np.stack([np.asarray(tile) for tile in tiles])})
