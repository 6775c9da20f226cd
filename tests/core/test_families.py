"""Every family generates through `openllm.LLM`, and says what transformers says."""

import shutil

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import openllm
from openllm_core import CONFIG_MAPPING, AutoConfig, LLMRunnable, LLMRunner
from tests.support.families import family_checkpoint
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.tiny import auto_class_for, tiny_checkpoint

NUM_TOKENS = 4
MULTIMODAL = {"gemma4": "gemma4, small, multimodal", "qwen3.5": "qwen3_5, multimodal"}
NATIVE = [name for name, config in CONFIG_MAPPING.items() if not config.family.trust_remote_code]


@pytest.fixture(scope="module")
def tokenizer_files(tmp_path_factory):
    """A token for each byte, which keeps the checkpoints small."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("tokenizer")
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", NATIVE)
def test_a_tiny_checkpoint_of_the_family(name, tmp_path, tokenizer_files):
    config = AutoConfig.for_model(name)
    if name in MULTIMODAL:
        path = family_checkpoint(tmp_path, MULTIMODAL[name])
    else:
        path = tiny_checkpoint(tmp_path, getattr(transformers, config["architecture"]).config_class)
    shutil.copytree(tokenizer_files, path, dirs_exist_ok=True)
    with openllm.AutoLLM.for_model(name, model_id=str(path), kv_cache_dtype="float32") as llm:
        output = llm.generate(STORY_PROMPT, max_new_tokens=NUM_TOKENS, min_new_tokens=NUM_TOKENS, temperature=0)
        assert llm.config["start_name"] == name

    reference = auto_class_for(transformers.AutoConfig.from_pretrained(path)).from_pretrained(path)
    assert type(reference).__name__ == config["architecture"]
    assert reference.config.is_encoder_decoder == (config["model_type"] == "seq2seq_lm")
    prompt = torch.tensor([output.prompt_token_ids])
    expected = reference.generate(prompt, max_new_tokens=NUM_TOKENS, min_new_tokens=NUM_TOKENS, use_cache=False)
    assert output.outputs[0].token_ids == expected[0, -NUM_TOKENS:].tolist()

    lora = config.make_fine_tune_config("lora").to_peft_config()
    targets = set() if isinstance(lora.target_modules, str) else set(lora.target_modules)
    adapted = {module.rpartition(".")[2] for module in peft.get_peft_model(reference, lora).targeted_module_names}
    assert adapted
    assert targets <= adapted, "the family's strategy names modules that its models have"


def test_a_listed_model_gets_its_family():
    with openllm.LLM(SMOLLM) as llm:
        assert llm.generate(STORY_PROMPT, max_new_tokens=12, temperature=0).outputs[0].text == STORY_GREEDY
        assert (llm.config["start_name"], llm.config["eos_token_id"]) == ("smollm", (2,))
        assert isinstance(llm, LLMRunnable)
        assert isinstance(llm.to_runner(), LLMRunner)


@pytest.mark.parametrize(
    "adapter_type", ["lora", "adalora", "ia3", "prefix_tuning", "p_tuning", "prompt_tuning", "adaption_prompt"]
)
def test_each_adapter_type_attaches_with_no_further_settings(adapter_type, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path, "llama"))
    adapted = peft.get_peft_model(
        model, AutoConfig.for_model("llama").make_fine_tune_config(adapter_type).to_peft_config()
    )
    num_trainable, num_all = adapted.get_nb_trainable_parameters()
    assert 0 < num_trainable < num_all
