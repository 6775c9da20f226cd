"""The tests that the flax and tf suites share. Each names its backend in a subclass."""

import json
import os
import sys

import pytest
import safetensors.torch
import torch

from openllm.backends.keras.architectures import ARCHITECTURES
from openllm.backends.keras.backend import FlaxBackend, TfBackend, load_runner
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, ModelLoadError, UnsupportedError
from tests.support.backends import open_backend
from tests.support.checkout import run
from tests.support.exactness import SCENARIOS, Harness, reference_model
from tests.support.models import DISTILGPT2, STORY_PROMPT, checkpoint
from tests.support.tiny import tiny_checkpoint

FRAMEWORKS = {"flax": FlaxBackend.framework, "tf": TfBackend.framework}

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
UNUSUAL = {"rms_norm_eps": 0.01, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
EXPERTS = {"norm_topk_prob": True, "output_router_logits": True}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
ADMITTED = {
    "gemma": {"rms_norm_eps": 0.01, "head_dim": 32},
    "gemma2": {"rms_norm_eps": 0.01, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, **CAPS},
    "gemma3_text": {
        "rms_norm_eps": 0.01,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 8,
        "num_hidden_layers": 7,
        "rope_parameters": GEMMA3_ROPE,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {"n_inner": 96},
    "llama": {"rms_norm_eps": 0.01, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "mistral": {**UNUSUAL, "head_dim": 32, "sliding_window": 8, "dtype": "bfloat16"},
    "mixtral": {**UNUSUAL, "sliding_window": 8},
    "qwen2": {**UNUSUAL, "tie_word_embeddings": True},
    "qwen2_moe": {**UNUSUAL, **EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3": {**UNUSUAL, "head_dim": 32},
    "qwen3_moe": {**UNUSUAL, **EXPERTS, "head_dim": 32},
    "smollm3": {**UNUSUAL, "no_rope_layer_interval": 2},
}
"""Each with the fields that it admits off their usual values, so that one which is dropped shows in the logits."""

REFUSED = [
    ("llama", {"attention_bias": True}, "attention_bias"),
    ("llama", {"mlp_bias": True}, "mlp_bias"),
    ("llama", {"head_dim": 32}, "head_dim"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act"),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type linear"),
    ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type yarn"),
    ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
    ("mistral", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ("mistral", {"torch_dtype": "float32"}, "dtype"),
    ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ("gemma", {"rope_theta": 1e6}, "rope_theta"),
    ("gemma2", {"query_pre_attn_scalar": 288}, "query_pre_attn_scalar"),
    ("gemma3_text", {"sliding_window_pattern": 2}, "layer_types"),
    ("gemma3_text", {"rope_local_base_freq": 500.0}, "rope_theta of sliding_attention"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("smollm3", {"tie_word_embeddings": False}, "tie_word_embeddings"),
]

PROGRAM = """
import sys, psutil, openllm
from pathlib import Path
llm = openllm.LLM(sys.argv[1], backend=sys.argv[2], threads=5, device="cpu")
stream = llm.generate_iterator("Hello", max_new_tokens=500, ignore_eos=True)
next(stream)
print(sum("Eigen" in Path(f"/proc/self/task/{each.id}/comm").read_text() for each in psutil.Process().threads()))
"""


def read_and_decode(harness):
    """Two sequences at different positions in each batch, in only two compiled shapes."""
    long, short = harness.sequence(28, 2), harness.sequence(17, 2)
    harness.step((long, 16, 8), (short, 7, 0))
    harness.step((short, 10, 4), (long, 12, 4))
    harness.finish(long, short)


class KerasSuite:
    backend: str
    auto_class: type

    @pytest.fixture(scope="class")
    @classmethod
    def llama(cls, tmp_path_factory):
        return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")

    def harness(self, folder, tolerance=1e-4, **engine):
        spec = ModelSpec(files=ModelFiles(folder, folder / "derived"), engine=EngineConfig(**engine))
        return Harness(load_runner(FRAMEWORKS[self.backend], spec), folder, tolerance=tolerance)

    @pytest.mark.parametrize("name", ARCHITECTURES)
    def test_it_matches_transformers(self, tmp_path, name):
        read_and_decode(self.harness(tiny_checkpoint(tmp_path, name, **ADMITTED[name])))

    def test_every_kind_of_step(self, llama):
        harness = self.harness(llama)
        for scenario in SCENARIOS:
            scenario(harness)

    def test_padding_may_reach_past_the_last_position(self, tmp_path):
        harness = self.harness(tiny_checkpoint(tmp_path, "gpt2", n_positions=20))
        sequence = harness.sequence(20, 0)
        harness.step((sequence, 13, 8))
        harness.step((sequence, 7, 7))

    def test_bfloat16_is_honoured(self, llama):
        self.check_dtype(llama, "bfloat16", 0.03)

    def check_dtype(self, llama, dtype, tolerance):
        harness = self.harness(llama, tolerance, dtype=dtype)
        assert {weight.dtype for weight in harness.runner.backbone.weights} == {dtype}
        read_and_decode(harness)

    def test_the_auto_class_gives_the_text_of_transformers(self):
        llm = self.auto_class.for_model("opt", DISTILGPT2)
        try:
            (output,) = llm.generate(STORY_PROMPT, max_new_tokens=8, temperature=0).outputs
            assert (llm.backend, type(llm.model).__name__) == (self.backend, "GPT2Backbone")
            token_ids = llm.tokenize(STORY_PROMPT)
        finally:
            llm.close()
        logits = reference_model(checkpoint(DISTILGPT2))(torch.tensor([[*token_ids, *output.token_ids]])).logits
        assert list(output.token_ids) == logits[0, -9:-1].argmax(-1).tolist()

    @pytest.mark.parametrize(("name", "fields", "words"), REFUSED, ids=[row[2] for row in REFUSED])
    @pytest.mark.parametrize("has_weights", [False, True])
    def test_a_field_that_keras_hub_drops_is_refused(self, tmp_path, name, fields, words, has_weights):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": name, **fields}))
        if has_weights:
            (tmp_path / "model.safetensors").touch()
        with pytest.raises(UnsupportedError, match=f"model's {words}: use --backend pt"):
            open_backend(tmp_path, tmp_path, name=self.backend)

    def test_what_this_process_cannot_give_is_refused(self, llama, tmp_path):
        open_backend(llama, tmp_path, name=self.backend).close()
        (other,) = set(FRAMEWORKS) - {self.backend}
        with pytest.raises(UnsupportedError, match=f"Keras already runs on {FRAMEWORKS[self.backend]}"):
            load_runner(FRAMEWORKS[other], ModelSpec(files=ModelFiles(llama, tmp_path)))
        with pytest.raises(UnsupportedError, match="already chosen its threads"):
            open_backend(llama, tmp_path, name=self.backend, threads=999)
        with pytest.raises(GpuNotAvailableError):
            open_backend(llama, tmp_path, name=self.backend, device="99")

    def test_a_model_too_big_for_the_memory_is_refused(self, llama, tmp_path, monkeypatch):
        monkeypatch.setattr("openllm.machine.memory.available_memory", lambda: 1000)
        with pytest.raises(ModelLoadError, match="GiB is free"):
            open_backend(llama, tmp_path, name=self.backend, device="cpu")

    def test_weights_that_it_cannot_read_are_reported(self, tmp_path):
        file = tiny_checkpoint(tmp_path, "llama") / "model.safetensors"
        weights = safetensors.torch.load(file.read_bytes())
        del weights["model.norm.weight"]
        safetensors.torch.save_file(weights, file)
        with pytest.raises(ModelLoadError, match=r"model\.norm\.weight"):
            open_backend(tmp_path, tmp_path, name=self.backend)
        file.rename(tmp_path / "pytorch_model.bin")
        with pytest.raises(UnsupportedError, match="only safetensors"):
            open_backend(tmp_path, tmp_path, name=self.backend)

    def test_a_program_gets_its_threads_and_leaves_in_mid_stream_with_no_noise_or_files(self, tmp_path):
        folder, home = tiny_checkpoint(tmp_path / "model", "gpt2", tokenizer=DISTILGPT2), tmp_path / "home"
        home.mkdir()
        done = run(sys.executable, "-c", PROGRAM, folder, self.backend, env=os.environ | {"HOME": str(home)})
        assert (done.stdout, done.stderr) == ("5\n", "")
        assert [path.name for path in home.iterdir() if path.name not in (".cache", ".config")] == []
