"""The pieces that several towers have."""

import attrs
import numpy as np

from openllm.models.config_values import MOST_LAYERS, OBJECT, ROPE_PARAMETERS, Config, size_up_to
from openllm.models.description import Product
from openllm.models.encoder_blocks import linear
from openllm.models.rope import rope_parameters
from openllm.models.vision.description import Floats, Patches
from openllm.models.vision.family import Fields
from openllm.weights.naming import Naming
from openllm_core.exceptions import UnsupportedError

NUM_LAYERS = size_up_to(MOST_LAYERS)
SIDE = size_up_to(4096)
"""Of a patch or of a head."""


@attrs.frozen(kw_only=True)
class TowerNaming(Naming):
    modules: tuple[str, ...]
    """Those that make up the tower. Checkpoints have them with or without `model.` in front."""

    def rename(self, name: str) -> str | None:
        name = name.removeprefix("model.")
        return super().rename(name) if name.partition(".")[0] in self.modules else None


def exact_linear(module: str, depth: int, width: int) -> Product:
    """For what lies before and after the layers: all of the image passes through it, and it is little work."""
    return linear(module, depth, width)._replace(may_quantize=False)


def axial_fields(base: float) -> Fields:
    return {
        **dict.fromkeys(("rope_parameters", "rope_scaling"), (OBJECT, None)),
        "rope_theta": (ROPE_PARAMETERS["rope_theta"], base),
    }


def axial_frequencies(config: Config, head_size: int) -> list[float]:
    """Those of one axis, which turns half of a head's pairs."""
    parameters = rope_parameters(config)
    if parameters.get("rope_type", parameters.get("type")) not in (None, "default", "axial") or head_size % 4:
        raise UnsupportedError("it does not know this RoPE of the image tower")
    exponents = np.arange(0, head_size // 2, 2, dtype=np.float32) / (head_size // 2)
    return [*1 / np.float32(parameters.get("rope_theta", config["rope_theta"])) ** exponents]


def by_colour(patches: Patches, num_frames: int = 1) -> Floats:
    """A row for each patch, in the order of a convolution's weights. A still image is each of a video's frames."""
    planes = patches.pixels.transpose(0, 3, 1, 2)
    return np.repeat(planes, num_frames, axis=1).reshape(len(planes), -1)
