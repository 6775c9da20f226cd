"""Adapters that are trained here are served with what they learnt."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch

import openllm
from openllm_core.exceptions import ValidationError
from openllm_core.literals import AdapterType
from tests.support.models import DISTILGPT2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tiny):
    return str(tiny("llama", tokenizer=DISTILGPT2))


def test_the_example_teaches_a_served_model_a_fact(tmp_path):
    example = Path(__file__).parents[2] / "examples/fine_tune.py"
    output = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    before, after = output.splitlines()[-2:]
    assert before.startswith("base: ")
    assert "Barnacle" not in before
    assert after == 'lighthouse: "The lighthouse\'s cat is called Barnacle."'


@pytest.mark.parametrize("adapter_type", get_args(AdapterType))
def test_every_type_trains_and_is_served_as_trained(adapter_type, base, tmp_path):
    torch.manual_seed(0)
    with openllm.LLM(base) as llm:
        model, tokenizer = llm.prepare_for_training(adapter_type)
    batch = tokenizer(["Once upon a time", "Hi"], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)
    losses = []
    for _ in range(4):
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    model.eval().save_pretrained(tmp_path)
    expected = model(input_ids=batch["input_ids"][:1]).logits[0, -1].log_softmax(-1).max(-1)
    with openllm.LLM(base, adapter_map={str(tmp_path): "mine"}, runner="paged") as llm:
        output = llm.generate("Once upon a time", adapter_name="mine", temperature=0, max_new_tokens=1, logprobs=1)
    assert output.outputs[0].logprobs[0][expected.indices.item()] == pytest.approx(expected.values.item(), abs=1e-4)


def test_layers_that_the_model_lacks_are_one_clear_line(base):
    with openllm.LLM(base) as llm, pytest.raises(ValidationError, match=r"^Cannot attach lora .*no_such_layer.*$"):
        llm.prepare_for_training(target_modules=["no_such_layer"])
