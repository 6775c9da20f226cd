"""An adapter that was trained after tokens were added to its base."""

import peft
import pytest
import transformers

from openllm.runners.choose import choose_runner
from openllm.weights.adapters import read_adapter
from openllm_core.exceptions import ModelLoadError
from tests.support.exactness import Harness, alone, reference_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def train(base, folder, vocab_size, *, save_embeddings=False, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | options)
    peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=save_embeddings)
    return {"x": read_adapter("x", folder)}


@pytest.mark.parametrize(
    ("vocab_size", "options"),
    [
        (262, {"save_embeddings": True}),
        (256, {"save_embeddings": True}),
        (262, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (262, {"target_modules": ["embed_tokens"]}),
        (262, {"target_modules": ["lm_head"]}),
        (262, {"trainable_token_indices": [259, 260, 261]}),
    ],
    ids=str,
)
def test_the_cause_and_the_cure_are_named(vocab_size, options, tiny, tmp_path, make_spec):
    adapters = train(tiny("llama"), tmp_path / "x", vocab_size, **options)
    words = rf"vocabulary of {vocab_size} tokens, and the model has 259\. Call resize_token_embeddings\({vocab_size}\)"
    with pytest.raises(ModelLoadError, match=words):
        choose_runner(make_spec(tiny("llama")), adapters)


def test_the_cure_works(tiny, tmp_path, make_spec):
    train(tiny("llama"), tmp_path / "x", 262, save_embeddings=True)
    model = reference_model(tiny("llama"))
    model.resize_token_embeddings(262, mean_resizing=False)
    peft.PeftModel.from_pretrained(model, tmp_path / "x").merge_and_unload().save_pretrained(tmp_path / "merged")
    alone(Harness(choose_runner(make_spec(tmp_path / "merged", runner="paged"), {}).runner, tmp_path / "merged"))


def test_with_the_same_vocabulary_such_an_adapter_is_served(tiny, tmp_path, make_spec):
    options = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}
    runner = choose_runner(make_spec(tiny("llama")), train(tiny("llama"), tmp_path / "x", 259, **options)).runner
    alone(Harness(runner, tiny("llama"), adapters={"x": tmp_path / "x"}), "x")
