"""What cannot run without a GPU: real vLLM must at least accept the arguments, and make of them what we mean."""

import json
import os
import shutil
import warnings

import attrs
import pytest

from openllm.backends.vllm.messages import Load
from openllm_core import AutoConfig
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError, ValidationError
from tests.support.backends import open_backend
from tests.support.tiny import tiny_adapter, tiny_checkpoint

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", category=DeprecationWarning)  # Of torch's own use of torch.jit, and the like.
    from openllm.backends.vllm.adapters import Adapters
    from openllm.backends.vllm.arguments import check_stages, engine_arguments, warnings_about


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """vLLM sets variables as it makes a config, and the other tests' processes must not inherit them."""
    monkeypatch.setattr(os, "environ", dict(os.environ))


def spec_of(path, **engine):
    return ModelSpec(files=ModelFiles(path, path / "cache"), engine=EngineConfig(**engine))


def config_of(spec, num_gpus=0):
    arguments = engine_arguments(Load(spec, num_gpus, has_tokenizer=True), Adapters(spec))
    return arguments.create_engine_config()


def with_config(tiny, folder, **changes):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | changes))
    return folder


def test_by_default_nothing_is_lost_and_nothing_is_added(tiny, tmp_path):
    (with_config(tiny, tmp_path, dtype="bfloat16") / "generation_config.json").write_text('{"max_new_tokens": 3}')
    first, second = config_of(spec_of(tmp_path)), config_of(spec_of(tmp_path))
    assert str(first.model_config.dtype) == "torch.float32"
    assert first.model_config.get_diff_sampling_param() == {}
    assert first.model_config.seed != second.model_config.seed
    assert first.speculative_config is first.lora_config is first.model_config.quantization is None


def test_settings_arrive(tiny, tmp_path):
    settings = {"dtype": "bf16", "max_model_len": 99, "max_num_seqs": 7, "kv_cache_size": "3MiB"}
    spec = spec_of(tiny, gpu_memory_utilization=0.4, **settings)
    adapters = {
        name: tiny_adapter(tmp_path / name, tiny, r=17, target_modules=[name]) for name in ("q_proj", "up_proj")
    }
    config = config_of(attrs.evolve(spec, loader_kwargs={"enable_prefix_caching": False}, adapters=adapters))
    model, cache, lora = config.model_config, config.cache_config, config.lora_config
    assert (str(model.dtype), model.max_model_len, config.scheduler_config.max_num_seqs) == ("torch.bfloat16", 99, 7)
    assert (cache.kv_cache_memory_bytes, cache.gpu_memory_utilization) == (3 * 2**20, 0.4)
    assert not cache.enable_prefix_caching
    assert (lora.max_lora_rank, lora.max_loras, lora.target_modules) == (32, 3, [*adapters])


def test_prompt_lookup_is_there_for_the_asking(tiny):
    assert config_of(spec_of(tiny, prompt_lookup=True)).speculative_config.method == "ngram"


def test_a_worker_splits_the_model_over_its_gpus(tiny):
    parallel = config_of(spec_of(tiny), num_gpus=4).parallel_config
    assert (parallel.tensor_parallel_size, parallel.distributed_executor_backend) == (4, "mp")


def test_a_pipeline_that_would_die_at_its_first_request_is_refused(tiny):
    with pytest.raises(UnsupportedError, match="without compiling"):
        check_stages(config_of(spec_of(tiny, pipeline_parallel_size=2)))


def test_several_machines_go_through_ray(tiny):
    command = Load(spec_of(tiny, ray_address="127.0.0.1:6379", pipeline_parallel_size=2), 4, has_tokenizer=True)
    arguments = engine_arguments(command, Adapters(command.spec))
    sizes = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
    assert (*sizes, arguments.distributed_executor_backend) == (4, 2, "ray")


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True},
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ],
    ids=["gptq", "awq"],
)
def test_a_quantised_checkpoint_is_recognised(tiny, tmp_path, stored, is_named):
    folder, method = with_config(tiny, tmp_path, quantization_config=stored, dtype="float16"), stored["quant_method"]
    model = config_of(spec_of(folder, quantize=method if is_named else None)).model_config
    assert method in model.quantization
    assert str(model.dtype) == "torch.float16"


def test_a_method_of_vllms_own_is_passed_on(tiny):
    assert config_of(spec_of(tiny, quantize="fp8_per_channel")).model_config.quantization == "fp8_per_channel"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quantize": "fp9"}, "no quantisation method 'fp9'"),
        ({"quantize": "int4"}, "only on a GPU"),
        ({"device": "0"}, "only on a CPU"),
        ({"max_model_len": 513}, "at most 512"),
    ],
    ids=str,
)
def test_bad_settings_are_named(tiny, settings, words):
    with pytest.raises(ValidationError, match=words):
        config_of(spec_of(tiny, **settings))


def test_a_misspelt_engine_argument_is_named(tiny):
    with pytest.raises(ValidationError, match="Did you mean 'enforce_eager'"):
        config_of(attrs.evolve(spec_of(tiny), loader_kwargs={"enforce_eagre": True}))


def test_narrower_weights_and_a_shorter_context_are_not_silent(tiny):
    assert warnings_about(spec_of(tiny), "float32", 512) == []
    assert warnings_about(spec_of(tiny, dtype="float16", max_model_len=100), "float16", 100) == []
    dtype, context = warnings_about(spec_of(tiny), "bfloat16", 256)
    assert "float32 checkpoint as bfloat16" in dtype
    assert "256 tokens and not 512" in context


def test_an_adapter_that_vllm_would_misread_is_refused(tiny, tmp_path):
    smaller = tiny_adapter(tmp_path / "smaller", tiny_checkpoint(tmp_path / "base", "llama"))
    with pytest.raises(ModelLoadError, match="does not fit"):
        Adapters(attrs.evolve(spec_of(tiny), adapters={"smaller": smaller}))
    with pytest.raises(UnsupportedError, match="not a plain LoRA"):
        Adapters(attrs.evolve(spec_of(tiny), adapters={"dora": tiny_adapter(tmp_path / "dora", tiny, use_dora=True)}))


def test_a_failure_in_the_host_process_comes_back_in_one_line(tiny, tmp_path):
    with pytest.raises(ModelLoadError, match=r"^vLLM could not load the model .*unheard_of.*$"):
        open_backend(with_config(tiny, tmp_path, model_type="unheard_of"), tmp_path, name="vllm")


def test_a_config_becomes_sampling_params():
    fields = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "n": 2, "seed": 4, "logprobs": 1}
    fields |= {"stop": ["x"], "logit_bias": {3: 1.5}, "presence_penalty": 1, "repetition_penalty": 1.1}
    config = AutoConfig.for_model("llama", min_new_tokens=2, max_new_tokens=9, eos_token_id=[7], **fields)
    params = config.to_sampling_config()
    assert {name: getattr(params, name) for name in fields} == fields
    assert (params.min_tokens, params.max_tokens, params.stop_token_ids) == (2, 9, [7])
