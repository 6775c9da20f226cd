"""Tiny random checkpoints of models that read images as well as text."""

import transformers

from tests.support.tiny import _SIZES, _randomise

_VISION_SIZES = {"depth": 1, "num_heads": 4, "embed_dim": 64, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}


def _shrunk(stored):
    sizes = _SIZES | _VISION_SIZES | {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    small = {
        name: _shrunk(value) if isinstance(value, dict) else sizes.get(name, value) for name, value in stored.items()
    }
    return small | {name: small[name][:2] for name in ("layer_types", "mlp_layer_types") if small.get(name)}


def tiny_vision_checkpoint(path, architecture, **text_settings):
    config_class = transformers.CONFIG_MAPPING[architecture]
    settings = _shrunk(config_class().to_dict())
    settings.get("text_config", settings).update(text_settings)
    transformers.set_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config_class(**settings))
    _randomise(model)
    model.save_pretrained(path)
    return path
