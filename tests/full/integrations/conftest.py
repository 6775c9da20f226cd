import json

import numpy as np
import pytest
from langchain_core.exceptions import OutputParserException
from safetensors.numpy import save_file

from openllm import LLM
from openllm.testing import run_server
from tests.support.frameworks import no_tracing  # noqa: F401
from tests.support.models import SMOLLM

NOT_FOR_US = {
    # SmolLM2 takes only text, and LangChain's cases for images download theirs.
    "test_audio_inputs",
    "test_image_inputs",
    "test_image_tool_message",
    "test_pdf_inputs",
    "test_pdf_tool_message",
    # LangChain's `dumps` cannot hold an LLM.
    "test_serdes",
    # These only measure time.
    "test_init_time",
    "test_stream_time",
}
"""Standard cases that would skip themselves or assert nothing. A suite's class may not delete them."""

_ENDLESS = "its joke about cats does not end within the limit of 100 tokens"
NEED_A_CLEVERER_MODEL = {
    "test_agent_loop": "it calls no tool unless it is made to",
    "test_unicode_tool_call_integration": "its call does not end within the limit of 100 tokens",
    "test_structured_output": _ENDLESS,
    "test_structured_output_async": _ENDLESS,
    "test_structured_output_optional_param": _ENDLESS,
    "test_structured_output_pydantic_2_v1": _ENDLESS,
}
"""Standard cases that SmolLM fails, and how. docs/internals/development.md lists them too."""


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.cls and (reason := NEED_A_CLEVERER_MODEL.get(item.originalname)):
            item.add_marker(pytest.mark.xfail(reason=reason, raises=(AssertionError, OutputParserException)))
    config.hook.pytest_deselected(items=[item for item in items if item.originalname in NOT_FOR_US])
    items[:] = [item for item in items if item.originalname not in NOT_FOR_US]


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """SmolLM, with a LoRA named `noisy`."""
    folder, random = tmp_path_factory.mktemp("adapter"), np.random.default_rng(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": random.normal(0, 0.1, shape)
        for layer in range(30)
        for side, shape in [("A", (4, 576)), ("B", (192, 4))]
    }
    save_file(
        {name: weight.astype("float32") for name, weight in weights.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 4, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"model_id": SMOLLM, "adapter_map": {str(folder): "noisy"}, "max_new_tokens": 100}


@pytest.fixture(scope="session")
def llm(settings):
    with LLM(**settings) as llm:
        yield llm


@pytest.fixture(scope="session")
def remote(settings):
    with run_server(**settings, api_key=["sesame"], served_model_name=["smol"]) as client:
        yield {"address": client.address, "api_key": "sesame"}


@pytest.fixture(params=["in process", "remote"])
def place(request):
    """An adapter's keywords for where the model is."""
    if request.param == "remote":
        return request.getfixturevalue("remote")
    return {"llm": request.getfixturevalue("llm")}
