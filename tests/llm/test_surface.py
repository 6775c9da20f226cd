import asyncio
import json

import pytest
import transformers

import openllm
import openllm_core
from openllm import (
    LLM,
    AutoConfig,
    AutoLLM,
    ForbiddenAttributeError,
    GpuNotAvailableError,
    UnsupportedError,
    ValidationError,
)
from tests.support.library import run_python
from tests.support.models import SMOLLM


def test_the_public_names():
    own = {"LLM", "AutoLLM", "AutoFlaxLLM", "AutoTFLLM", "AutoVLLM", "ImageCaps", "Runner"}
    own |= {"build", "client", "import_model", "list_models", "serve", "start", "start_grpc", "testing"}
    assert set(openllm.__all__) == own | set(openllm_core.__all__)
    assert all(hasattr(openllm, name) for name in openllm.__all__)


def test_importing_and_constructing_load_nothing_heavy():
    script = """
        import sys, openllm
        llm = openllm.LLM("opt")
        heavy = "torch transformers numba numpy bentoml huggingface_hub tokenizers jinja2 httpx prometheus_client"
        print(llm.model_id, llm.config["start_name"], llm.backend, sorted(sys.modules.keys() & heavy.split()))
    """
    assert run_python(script) == "facebook/opt-1.3b opt pt []\n"


def test_a_hub_id_and_its_properties():
    llm = LLM.from_pretrained(SMOLLM, top_k=3)
    assert (llm.model_id, llm.llm_type) == (SMOLLM, "HuggingFaceTB--SmolLM2-135M-Instruct")
    assert llm.make_tag() == llm.ensure_pretrained_exists().tag == llm.tag
    settings = json.loads(llm.identifying_params["configuration"])["generation_config"]
    assert (settings["top_k"], settings["eos_token_id"]) == (3, [2])
    assert SMOLLM in json.loads(llm.identifying_params["model_ids"])


def test_model_and_tokenizer_are_transformers_own(tiny):
    assert isinstance(tiny.model, transformers.LlamaForCausalLM)
    assert isinstance(tiny.tokenizer, transformers.PreTrainedTokenizerBase)


@pytest.mark.parametrize("name", ["model", "tokenizer", "config_class", "import_kwargs"])
def test_what_cannot_be_assigned(tiny, name):
    with pytest.raises(ForbiddenAttributeError, match=name):
        setattr(tiny, name, None)


@pytest.mark.parametrize(("typo", "meant"), [("quantise_", "quantise"), ("temprature", "temperature")])
def test_an_unknown_keyword_is_an_error(typo, meant):
    with pytest.raises(ValidationError, match=f"Did you mean '{meant}'"):
        LLM(SMOLLM, **{typo: 1})


@pytest.mark.parametrize("name", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_splitting_a_model_on_a_cpu_is_refused(tiny_folder, name):
    with pytest.raises(UnsupportedError) as caught:
        LLM(tiny_folder, device="cpu", **{name: 2}).load()
    assert caught.value.param == name


def test_aliases_and_loader_keywords_arrive(tiny_folder):
    with LLM(tiny_folder, torch_dtype="bfloat16", device_map="cpu", _tokenizer_add_prefix_space=True) as llm:
        assert llm.detokenize(llm.tokenize("Hi")) == " Hi"
        assert str(llm.model.dtype) == "torch.bfloat16"


def test_a_request_beats_a_keyword_which_beats_the_environment(tiny_folder, monkeypatch):
    monkeypatch.setenv("OPENLLM_MODEL_ID", str(tiny_folder))
    monkeypatch.setenv("OPENLLM_GENERATION_MAX_NEW_TOKENS", "2")
    with LLM(ignore_eos=True) as plain, LLM(ignore_eos=True, max_new_tokens=3) as own:
        outputs = [plain.generate("Hi"), own.generate("Hi"), own.generate("Hi", max_new_tokens=4)]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 3, 4]


def test_a_familys_defaults_are_only_for_its_own_models(tiny_folder):
    assert AutoLLM.for_model("dolly_v2").config["top_p"] == 0.92
    config = AutoLLM.for_model("dolly-v2", str(tiny_folder)).config
    assert (config["start_name"], config["top_p"], config.template) == ("dolly-v2", 1.0, None)


def test_a_family_that_needs_a_gpu_says_so_before_any_download(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    family = AutoConfig.infer_class_from_name("opt").model_derivate("BigConfig", requires_gpu=True)
    for use in (LLM.load, lambda llm: llm("Hi")):
        with pytest.raises(GpuNotAvailableError):
            use(LLM("./no-such-folder", family()))


def test_the_auto_classes_set_the_backend():
    classes = [AutoLLM, openllm.AutoVLLM, openllm.AutoFlaxLLM, openllm.AutoTFLLM]
    assert [auto.for_model("opt").backend for auto in classes] == ["pt", "vllm", "flax", "tf"]
    with pytest.raises(ValidationError, match="AutoVLLM runs on vllm"):
        openllm.AutoVLLM.create_runner("opt", backend="pt")


def test_a_runner(tiny, tiny_folder):
    runner = openllm.Runner("llama", str(tiny_folder), max_batch_size=2, temperature=0, max_new_tokens=3)
    assert isinstance(runner, openllm.LLMRunner)
    assert isinstance(runner.llm, openllm.LLMRunnable)
    assert (runner.name, runner.backend, runner.has_adapters) == ("llm-llama-runner", "pt", False)
    expected = tiny("Hi", max_new_tokens=3)
    assert runner("Hi", **runner.config.model_dump(flatten=True)) == runner.run("Hi") == expected
    assert runner.generate.run("Hi").outputs == asyncio.run(runner.generate.async_run("Hi")).outputs
    assert asyncio.run(runner.generate_one.async_run("Hi", [])) == [{"generated_text": expected}]
    assert "".join(delta.outputs[0].text for delta in runner.generate_iterator("Hi")) == expected

    deltas = runner.generate_iterator("Hi", n=5, max_new_tokens=40, temperature=1, ignore_eos=True)
    order = [delta.outputs[0].index for delta in deltas]
    assert len(set(order[:40])) == 2, "two choices run, and the others wait"
    with pytest.raises(ValidationError, match="once the model is loaded"):
        runner.llm.to_runner(max_batch_size=3)


def test_training_works_on_a_copy(tiny):
    model, tokenizer = tiny.prepare_for_training(r=2)
    model(**tokenizer("Hi there", return_tensors="pt")).logits.sum().backward()
    trained = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert trained
    assert all("lora_" in name for name in trained)
    assert not any("lora_" in name for name, _ in tiny.model.named_parameters())
