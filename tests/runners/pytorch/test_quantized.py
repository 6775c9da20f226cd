"""Our int8 and int4 products inside transformers models, with and without adapters."""

import attrs
import numpy as np
import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from openllm.runners.paged.runner import load_paged
from openllm.runners.plain.runner import load_plain
from openllm.runners.pytorch.clone import clone_sharing_weights
from openllm.runners.pytorch.model import load_transformers_model
from openllm.runners.pytorch.quantized_linear import QuantizedLinear
from openllm.weights.adapters import read_adapter
from openllm_core.exceptions import UnsupportedError
from tests.support.exactness import Harness, chunked, mixed_adapters, reference_logits, reference_model
from tests.support.tiny import tiny_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# Activations are rounded to 8 bits, so a last-place difference between two orders of summing can flip a rounding.
SAME_PRODUCTS = 2e-2
MOST_ERROR = {"int8": 0.05, "int4": 0.45}
"""Against float32, relative to the logits' size. Random weights have no structure to spare, so int4 is rough."""


@pytest.mark.parametrize(
    ("architecture", "load", "quantize"),
    [
        ("opt", load_paged, "int8"),
        ("opt", load_paged, "int4"),
        ("gemma2", load_paged, "int8"),
        ("falcon", load_paged, "int8"),
        ("gpt2", load_paged, "int8"),
        ("mixtral", load_paged, "int8"),
        ("t5", load_plain, "int8"),
        ("mamba", load_plain, "int8"),
    ],
)
def test_quantised_models_stay_near_float32_and_run_alike_in_chunks(architecture, load, quantize, tiny, make_spec):
    # T5 does not scale its attention scores, so that its real weights are small.
    path = tiny(architecture, dtype="bfloat16", **({"d_kv": 2} if architecture == "t5" else {}))
    spec = make_spec(path, quantize=quantize)
    model = load_transformers_model(spec)
    assert isinstance(model.get_output_embeddings(), QuantizedLinear)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    actual, exact = (reference_logits(each, list(range(5, 25)), 10) for each in (model, reference_model(path)))
    errors = np.linalg.norm(actual - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert 1e-4 < np.median(errors) < MOST_ERROR[quantize]
    chunked(Harness(load(model, spec, {}), path, references={None: model}, tolerance=SAME_PRODUCTS))


@pytest.mark.parametrize(("architecture", "quantize"), [("llama", "int4"), ("gpt2", "int8")])
def test_adapters_over_quantised_weights_match_peft_over_the_same(architecture, quantize, tiny, tmp_path, make_spec):
    base = tiny(architecture)
    configs = {"a": None, "b": None, "ia3": peft.IA3Config(), "prompt": peft.PromptTuningConfig(num_virtual_tokens=8)}
    paths = {
        name: tiny_adapter(tmp_path / name, base, config, seed=seed, strength=0.1 if config is None else 0.5)
        for seed, (name, config) in enumerate(configs.items())
    }
    spec = make_spec(base, quantize=quantize)
    model = load_transformers_model(spec)
    runner = load_paged(model, spec, {name: read_adapter(name, path) for name, path in paths.items()})
    references = {name: peft.PeftModel.from_pretrained(clone_sharing_weights(model), paths[name]) for name in paths}
    assert runner.is_paged("a")
    mixed_adapters(
        Harness(runner, base, adapters=paths, references={None: model, **references}, tolerance=SAME_PRODUCTS)
    )


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "olora"}]
)
def test_an_adapter_that_needs_the_real_weights_is_refused(options, tiny, tmp_path, make_runner):
    adapter = tiny_adapter(tmp_path / "x", tiny("llama"), **options)
    with pytest.raises(UnsupportedError, match="Omit --quantize"):
        make_runner(load_paged, tiny("llama"), {"x": adapter}, quantize="int8")


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_the_layers_used_on_a_gpu_can_be_shared_by_runners_and_adapters(bits, tiny, tmp_path, make_spec):
    """bitsandbytes' layers also run on a CPU, slowly."""
    base = tiny("llama", intermediate_size=128)
    paths = {
        "lora": tiny_adapter(tmp_path / "lora", base),
        "ia3": tiny_adapter(tmp_path / "ia3", base, peft.IA3Config(), strength=0.5),
    }
    keywords = {"quantization_config": BitsAndBytesConfig(**{bits: True}), "device_map": {"": "cpu"}}
    spec = attrs.evolve(make_spec(base), loader_kwargs=keywords)
    model = load_transformers_model(spec)
    runner = load_paged(model, spec, {name: read_adapter(name, path) for name, path in paths.items()})
    references = {name: peft.PeftModel.from_pretrained(load_transformers_model(spec), paths[name]) for name in paths}
    mixed_adapters(
        Harness(runner, base, adapters=paths, references={None: model, **references}, tolerance=SAME_PRODUCTS)
    )
