"""A published Q4_K_M file of Gemma 3 270M."""

import numpy as np
import torch

from openllm import LLM, store
from tests.support.checkout import ROOT
from tests.support.gemma import download_gemma


def test_it_agrees_with_transformers_on_the_same_weights_in_no_more_room(tmp_path):
    file = download_gemma(tmp_path)
    with LLM(file, max_model_len=1024) as llm, torch.inference_mode():
        prompt = llm.tokenize((ROOT / "LICENSE").read_text())[:700]  # Longer than its window.
        found = llm.generate(prompt, prompt_logprobs=0, max_new_tokens=1).prompt_logprobs
        expected = llm.model(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1)[range(699), prompt[1:]]
        assert llm.backend == "pt"
    ours = np.array([each[token_id] for each, token_id in zip(found[1:], prompt[1:], strict=True)])
    assert np.abs(ours - expected.numpy()).mean() < 0.06
    assert 0 < store.resolve(file).derived_size < 1.1 * file.stat().st_size
