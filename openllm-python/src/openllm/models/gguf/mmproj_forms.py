"""How llama.cpp's converter stores each image tower in an `mmproj` file, and what it leaves unsaid."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.models.gguf.form import StoredName
from openllm.weights.gguf.file import GgufFile, T
from openllm.weights.gguf.vocabulary import GgufVocabulary
from openllm_core.exceptions import UnsupportedError

Shape: TypeAlias = tuple[int, ...]
Rearrange: TypeAlias = Callable[[Sequence[NDArray[Any]], Shape], NDArray[Any]]
"""From the stored tensors to the values of one with that shape, in their order."""

_QWEN_TOKENS = (64, 4096)
"""The fewest and the most for an image, where a file does not say."""
_SMOLVLM_TILES = 4
"""Along the longest edge, where a file does not say."""


class Configs(NamedTuple):
    """As `read_vision` takes them."""

    model: dict[str, Any]
    processor: dict[str, Any]


class Sources:
    """The keys and the shapes of an `mmproj`, and those of its model. Keys go without `clip.vision.`."""

    def __init__(self, file: GgufFile, model: GgufFile) -> None:
        self.file, self.model = file, model
        self.vocabulary = GgufVocabulary(model)

    def get(self, key: str, otherwise: T) -> T:
        value = self.file.get(f"clip.vision.{key}", type(otherwise))
        return otherwise if value is None else value

    def size(self, key: str, otherwise: int = 0) -> int:
        if (size := self.get(key, otherwise)) < 1:
            raise self.file.damaged(f"it has no clip.vision.{key} above 0")
        return size

    def shape(self, tensor: str, num_axes: int) -> Shape:
        found = self.file.tensors.get(tensor)
        if found is None or len(found.shape) != num_axes or 0 in found.shape:
            raise self.file.damaged(f"it lacks the tensor {tensor} with {num_axes} axes")
        return found.shape

    def scaling(self, mean: float, deviation: float) -> dict[str, Any]:
        usual = {"image_mean": mean, "image_std": deviation}
        given = {name: self.file.array(f"clip.vision.{name}", of_floats=True) for name in usual}
        return usual | {name: each.tolist() for name, each in given.items() if each is not None}

    def model_key(self, key: str) -> str:
        return f"{self.model.get('general.architecture', str)}.{key}"

    def find_token(self, token: str) -> int | None:
        """None unless the model has an embedding for it too."""
        token_id = self.vocabulary.tokens.ids.get(token)
        return (
            token_id if token_id is not None and token_id < self.model.tensors["token_embd.weight"].shape[0] else None
        )

    def token_id(self, token: str, *needed_too: str) -> int:
        for each in (token, *needed_too):
            if self.find_token(each) is None:
                raise UnsupportedError(f"it is for a model with the token {each}, which this one lacks")
        return self.vocabulary.tokens.ids[token]


@attrs.frozen(kw_only=True)
class MmprojForm:
    architectures: tuple[str, ...]
    """Those of the models that it can be for."""
    configs: Callable[[Sources], Configs]
    names: Mapping[str, StoredName]
    """The file's name for each module or tensor of the description. Those within a layer go without the layer."""
    rearranged: Mapping[str, Rearrange] = {}
    """By the description's tensor."""


def _layers_config(sources: Sources) -> dict[str, Any]:
    """The width of a dense block comes from its weights, since some converters guessed its key."""
    hidden = sources.size("embedding_length")
    return {
        "hidden_size": hidden,
        "intermediate_size": int(np.prod(sources.shape("v.blk.0.ffn_up.weight", 2))) // hidden,
        "num_hidden_layers": sources.size("block_count"),
        "num_attention_heads": sources.size("attention.head_count"),
        "patch_size": sources.size("patch_size"),
    }


def _siglip_config(sources: Sources) -> dict[str, Any]:
    epsilon = sources.get("attention.layer_norm_epsilon", 1e-6)
    return _layers_config(sources) | {"image_size": sources.size("image_size"), "layer_norm_eps": epsilon}


def _siglip_names(prefix: str) -> dict[str, StoredName]:
    return {
        f"{prefix}.embeddings.patch_embedding": "v.patch_embd",
        f"{prefix}.embeddings.position_embedding": "v.position_embd",
        f"{prefix}.post_layernorm": "v.post_ln",
        **{f"layer_norm{number}": f"ln{number}" for number in (1, 2)},
        **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
        "self_attn.out_proj": "attn_out",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }


def _smolvlm(sources: Sources) -> Configs:
    tower = _siglip_config(sources)
    model = {
        "model_type": "idefics3",
        "vision_config": tower,
        "scale_factor": sources.size("projector.scale_factor"),
        "image_token_id": sources.token_id("<image>", "<fake_token_around_image>"),
    }
    longest = sources.size("preproc_image_size", _SMOLVLM_TILES * tower["image_size"])
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tower["image_size"]}}
    return Configs(model, sizes | sources.scaling(0.5, 0.5))


def _gemma3(sources: Sources) -> Configs:
    tower = _siglip_config(sources)
    # Many files end just before the usual token. Its embedding is never used, so any special token will do.
    token = "<pad>" if sources.find_token("<image_soft_token>") is None else "<image_soft_token>"
    side = tower["image_size"] // tower["patch_size"] // sources.size("projector.scale_factor", 4)
    model = {
        "model_type": "gemma3",
        "vision_config": tower,
        "mm_tokens_per_image": side**2,
        "image_token_id": sources.token_id(token, "<start_of_image>", "<end_of_image>"),
    }
    size = dict.fromkeys(("height", "width"), tower["image_size"])
    return Configs(model, {"size": size, "image_token": token} | sources.scaling(0.5, 0.5))


def _around_gemma4(sources: Sources, model_type: str, tower: dict[str, Any]) -> Configs:
    patches = {
        "patch_size": sources.size("patch_size"),
        "pooling_kernel_size": sources.size("projector.scale_factor", 3),
    }
    # No key tells. The small sizes, which have an embedding for each layer, read an image from left to right.
    is_small = sources.model.get(sources.model_key("embedding_length_per_layer_input"), int)
    model = {
        "model_type": model_type,
        "vision_config": tower | patches | {"rms_norm_eps": sources.get("attention.layer_norm_epsilon", 1e-6)},
        "text_config": {
            "pad_token_id": sources.vocabulary.named_ids.get("pad_token"),
            "use_bidirectional_attention": None if is_small else "vision",
        },
        "image_token_id": sources.token_id("<|image|>", "<|image>", "<image|>"),
    }
    return Configs(model, patches | {"do_normalize": True} | sources.scaling(0.0, 1.0))


def _gemma4(sources: Sources) -> Configs:
    (head_size,) = sources.shape("v.blk.0.attn_q_norm.weight", 1)
    tower = _layers_config(sources) | {
        "head_dim": head_size,
        "num_key_value_heads": sources.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
        "position_embedding_size": sources.shape("v.position_embd.weight", 3)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in sources.file.tensors,
        "standardize": "v.std_bias" in sources.file.tensors,
    }
    return _around_gemma4(sources, "gemma4", tower)


def _gemma4_unified(sources: Sources) -> Configs:
    _, num_positions, hidden = sources.shape("v.position_embd.weight", 3)
    tower = {"mm_embed_dim": hidden, "output_proj_dims": hidden, "mm_posemb_size": num_positions}
    return _around_gemma4(sources, "gemma4_unified", tower)


def _qwen3_5(sources: Sources) -> Configs:
    tower, merge_size = _layers_config(sources), sources.size("spatial_merge_size", 2)
    tower |= {
        "spatial_merge_size": merge_size,
        "num_position_embeddings": sources.shape("v.position_embd.weight", 2)[0],
    }
    sections = sources.model.array(sources.model_key("rope.dimension_sections"))
    model = {
        "model_type": "qwen3_5",
        "vision_config": tower,
        "text_config": {"rope_parameters": {} if sections is None else {"mrope_section": sections[:3].tolist()}},
        "image_token_id": sources.token_id("<|image_pad|>"),
    }
    fewest, most = (count * (tower["patch_size"] * merge_size) ** 2 for count in _QWEN_TOKENS)
    processor = {
        "patch_size": tower["patch_size"],
        "merge_size": merge_size,
        "min_pixels": sources.size("image_min_pixels", fewest),
        "max_pixels": sources.size("image_max_pixels", most),
    }
    return Configs(model, processor | sources.scaling(0.5, 0.5))


def _by_pixel(stored: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
    """The converter puts a patch's colours one after the other, as a convolution has them."""
    return stored[0].reshape(*shape[:-1], 3, -1).swapaxes(-1, -2)


def _by_frame(stored: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
    """The converter cuts the kernel into one for each frame of a video."""
    return np.stack([frame.reshape(shape[0], 3, -1) for frame in stored], axis=2)


def _by_position(stored: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
    return stored[0].reshape(shape[1], shape[0], -1).swapaxes(0, 1)


_GEMMA4_PROJECTION = {"embed_vision.embedding_projection": "mm.input_projection"}

MMPROJ_FORMS = {
    "idefics3": MmprojForm(
        architectures=("llama",),
        configs=_smolvlm,
        names=_siglip_names("vision_model") | {"connector.modality_projection.proj": "mm.model.fc"},
    ),
    "gemma3": MmprojForm(
        architectures=("gemma3",),
        configs=_gemma3,
        names={
            **_siglip_names("vision_tower"),
            "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        },
    ),
    "gemma4v": MmprojForm(
        architectures=("gemma4",),
        configs=_gemma4,
        names={
            **_GEMMA4_PROJECTION,
            "vision_tower.patch_embedder.input_proj": "v.patch_embd",
            "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
            **{f"vision_tower.std_{name}": f"v.std_{name}" for name in ("bias", "scale")},
            "input_layernorm": "ln1",
            "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2",
            "post_feedforward_layernorm": "ffn_post_norm",
            **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
            **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
            "self_attn.o_proj": "attn_out",
            **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
        },
        rearranged={"vision_tower.patch_embedder.input_proj.weight": _by_pixel},
    ),
    "gemma4uv": MmprojForm(
        architectures=("gemma4",),
        configs=_gemma4_unified,
        names={
            **_GEMMA4_PROJECTION,
            "embed_vision.patch_ln1": "v.patch_norm.1",
            "embed_vision.patch_dense": "v.patch_embd",
            "embed_vision.patch_ln2": "v.patch_norm.2",
            "embed_vision.pos_embedding": "v.position_embd.weight",
            "embed_vision.pos_norm": "v.patch_norm.3",
        },
        rearranged={
            **{f"embed_vision.patch_{name}": _by_pixel for name in ("ln1.weight", "ln1.bias", "dense.weight")},
            "embed_vision.pos_embedding": _by_position,
        },
    ),
    "qwen3vl_merger": MmprojForm(
        architectures=("qwen35", "qwen35moe", "qwen4exp"),
        configs=_qwen3_5,
        names={
            "visual.patch_embed.proj.weight": [
                ("v.patch_embed.weight",),
                ("v.patch_embd.weight", "v.patch_embd.weight.1"),
            ],
            "visual.patch_embed.proj": "v.patch_embd",
            "visual.pos_embed": "v.position_embd",
            "visual.merger.norm": "v.post_ln",
            "visual.merger.linear_fc1": "mm.0",
            "visual.merger.linear_fc2": "mm.2",
            **{f"norm{number}": f"ln{number}" for number in (1, 2)},
            "attn.qkv": [("attn_q", "attn_k", "attn_v"), ("attn_qkv",)],
            "attn.proj": "attn_out",
            "mlp.linear_fc1": "ffn_up",
            "mlp.linear_fc2": "ffn_down",
        },
        rearranged={"visual.patch_embed.proj.weight": _by_frame},
    ),
}
"""By `clip.projector_type`. Where a tensor may be stored in two ways, the first is Ollama's."""
