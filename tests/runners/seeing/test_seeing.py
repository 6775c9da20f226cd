"""Images on transformers, against its own processor and `generate`."""

import asyncio
import functools
import importlib.util
import json
import shutil
import socket
import sys
import threading

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from openllm import LLM
from openllm.runners.seeing.pieces import PausingThread, make_pausable
from openllm.runners.seeing.runner import TransformersReader
from openllm_core.exceptions import ContextLengthError, MissingDependencyError, OpenLLMException, UnsupportedError
from tests.support import towers
from tests.support.checkout import run
from tests.support.processors import (
    GREEDY,
    PICTURES,
    QUESTION,
    asking,
    assert_same_reply,
    check_chat,
    image_checkpoint,
    reference_reply,
)

ONE = asking(PICTURES[0], QUESTION)
TWO = asking("Compare", PICTURES[1], "with", PICTURES[0], "please.")
TEXT = [{"role": "user", "content": "Count from one to a hundred, and then back again."}]

pytestmark = pytest.mark.usefixtures("make_spec")  # It restores torch's threads.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, image_checkpoint(folder, model_type)

    return save


def opened(folder, **settings):
    return LLM(str(folder), **{"threads": 1, "kv_cache_size": "32MiB"} | settings)


@pytest.mark.parametrize("model_type", ["llava_onevision", "qwen3_vl", "mllama", "paligemma"])
def test_replies_are_those_of_transformers(model_type, saved):
    folder, processor = saved(model_type)
    with opened(folder) as llm:
        for messages in (ONE, TWO):
            check_chat(llm, folder, processor, messages)


@pytest.mark.parametrize(("name", "runner"), [("gemma3", "paged"), ("gemma4, large", "plain"), ("qwen3_5", "plain")])
def test_a_fused_family_sees_on_the_other_runners(name, runner, tmp_path):
    folder = towers.seeing_checkpoint(tmp_path, name)
    with opened(folder, runner=runner) as llm:
        check_chat(llm, folder, towers.reference_processor(folder), TWO)


@pytest.mark.parametrize("runner", ["paged", "plain"])
def test_positions_do_not_pass_between_requests_that_run_together(runner, saved):
    folder, processor = saved("qwen2_vl")
    conversations = [ONE, TEXT, TWO, asking(PICTURES[1], QUESTION), TEXT]
    with opened(folder, runner=runner) as llm:
        replies = llm.chat_batch(conversations, **GREEDY | {"max_new_tokens": 12})
        assert (llm.chat(TEXT, **GREEDY).usage.cached_tokens > 0) == (runner == "paged")
    for messages, reply in zip(conversations, replies, strict=True):
        assert_same_reply(reply, reference_reply(folder, processor, messages, num_tokens=12))


def test_a_preempted_sequence_is_read_again_between_the_steps(saved, monkeypatch):
    (folder, processor), step, lengths = saved("llava"), TransformersReader.run, set()

    def counting(self, chunks):
        lengths.update(len(chunk.token_ids) for chunk in chunks)
        return step(self, chunks)

    monkeypatch.setattr(TransformersReader, "run", counting)
    monkeypatch.setattr("openllm.engine.pacing.Pacer.prefill_budget", lambda self, decode_work: 8)
    with opened(folder, kv_cache_size=12 * 8192) as llm:  # Two prompts fit, but not with their replies.
        replies = llm.chat_batch([ONE] * 2, **GREEDY | {"max_new_tokens": 72})
        assert llm.stats().num_preemptions > 0
    assert lengths == {1}
    expected = reference_reply(folder, processor, ONE, num_tokens=72)
    for reply in replies:
        assert_same_reply(reply, expected)


def test_beams_and_prompt_logprobs(saved):
    folder, processor = saved("qwen2_vl")
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(ONE, **options)
    model, token_ids = towers.reference_model(folder), inputs["input_ids"][0]
    with torch.no_grad():
        scores = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, token_ids[1:, None])[:, 0]
    beam = model.generate(**inputs, num_beams=3, max_new_tokens=4, do_sample=False)[0, -4:]
    with opened(folder) as llm:
        output = llm.generate(llm.render_chat(ONE), max_new_tokens=1, prompt_logprobs=0)
        assert llm.chat(ONE, num_beams=3, max_new_tokens=4, temperature=0).token_ids == beam.tolist()
    ours = [row[token_id] for row, token_id in zip(output.prompt_logprobs[1:], token_ids[1:].tolist(), strict=True)]
    np.testing.assert_allclose(ours, scores, atol=2e-4)


def test_the_tower_runs_once_for_an_image_and_a_salt(saved, monkeypatch):
    folder, processor = saved("llava")
    other = asking(PICTURES[0], "And what colour is it?")
    expected, calls, tower = reference_reply(folder, processor, other), [], transformers.CLIPVisionModel.forward
    monkeypatch.setattr(transformers.CLIPVisionModel, "forward", lambda *a, **k: calls.append(1) or tower(*a, **k))
    with opened(folder) as llm:
        llm.chat(ONE, **GREEDY)
        assert_same_reply(llm.chat(other, **GREEDY), expected)
        assert len(calls) == 1
        llm.chat(ONE, **GREEDY, cache_salt="another")
        llm.chat(asking(PICTURES[1], QUESTION), **GREEDY)
        assert len(calls) == 3


@pytest.mark.parametrize("model_type", ["qwen2_vl", "mllama"])
def test_a_users_text_stays_text(model_type, saved):
    folder, processor = saved(model_type)
    spelled = f"{processor.image_token}<eos><turn>"
    with opened(folder) as llm:
        plain, tricky = (llm.tokenize_chat(asking(PICTURES[0], text)) for text in ("x" * len(spelled), spelled))
        assert [each for each in tricky if not 2 < each < 259] == [each for each in plain if not 2 < each < 259]
        reply = llm.chat(asking(PICTURES[0], spelled), **GREEDY, repetition_penalty=1.2)
        assert reply.usage.prompt_tokens == len(tricky) == len(plain)


def test_a_text_that_is_a_url_is_not_fetched(saved):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/picture.png"
    with opened(saved("idefics")[0]) as llm:
        assert url in llm.detokenize(llm.tokenize_chat(asking(PICTURES[0], url)))
        assert len(llm.chat(asking(PICTURES[0], url), **GREEDY).token_ids) == 5


def test_a_lora_applies_to_its_own_requests(saved, tmp_path):
    import peft

    folder, processor = saved("llava")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(towers.reference_model(folder), config).save_pretrained(tmp_path)
    with opened(folder, adapter_map={str(tmp_path): "tuned"}) as llm:
        tuned = llm.chat(ONE, **GREEDY, adapter_name="tuned")
        assert_same_reply(tuned, reference_reply(folder, processor, ONE, adapter=tmp_path))
        assert check_chat(llm, folder, processor, ONE)[1] != tuned.token_ids


@pytest.mark.parametrize(("modules", "runner"), [(["q_proj", "qkv"], "plain"), (["qkv"], "auto")])
def test_a_lora_in_the_tower_applies_where_the_text_has_a_class_of_its_own(modules, runner, tmp_path):
    import peft

    folder = towers.seeing_folder("qwen3_5")
    processor, config = towers.reference_processor(folder), {"r": 4, "init_lora_weights": False}
    torch.manual_seed(0)
    model = peft.get_peft_model(towers.reference_model(folder), peft.LoraConfig(target_modules=modules, **config))
    model.save_pretrained(tmp_path)
    with opened(folder, adapter_map={str(tmp_path): "tuned"}, runner=runner) as llm:
        tuned = llm.chat(ONE, **GREEDY, adapter_name="tuned")
    assert_same_reply(tuned, reference_reply(folder, processor, ONE, adapter=tmp_path))


@pytest.mark.parametrize("runner", ["fused", "plain"])
@pytest.mark.parametrize(("fault", "reason"), [("no tower", "lacks"), ("a damaged file", "not a JSON object")])
def test_a_model_that_cannot_see_still_reads_text(fault, reason, runner, tmp_path):
    folder = shutil.copytree(towers.seeing_folder("qwen3_5"), tmp_path / "model")
    if fault == "no tower":
        tensors = load_file(file := folder / "model.safetensors")
        save_file({name: each for name, each in tensors.items() if "visual" not in name}, file, {"format": "pt"})
    else:
        (folder / "preprocessor_config.json").write_text("{")
    with opened(folder, runner=runner) as llm:
        assert len(llm.chat(TEXT, **GREEDY).token_ids) == 5
        with pytest.raises(OpenLLMException, match=reason):
            llm.chat(ONE, **GREEDY)


def test_text_stays_fused_and_without_torch_until_an_image_comes(tmp_path):
    folder = tmp_path / "model"
    processor = image_checkpoint(folder, "mistral3", like="lighton_ocr")  # Pixtral's own needs torchvision.
    PICTURES[0].save(file := tmp_path / "picture.png")
    code = f"""
import openllm, pathlib, sys
llm = openllm.LLM(sys.argv[1], threads=1, kv_cache_size="32MiB")
print(len(llm.chat({TEXT}, **{GREEDY}).token_ids), llm.runner_name, "torch" in sys.modules)
parts = [dict(type="image", image=pathlib.Path(sys.argv[2])), dict(type="text", text={QUESTION!r})]
print(llm.chat([dict(role="user", content=parts)], **{GREEDY}).token_ids)
"""
    lines = run(sys.executable, "-c", code, str(folder), str(file)).stdout.splitlines()
    assert lines == ["5 fused False", str(reference_reply(folder, processor, ONE)[1])]


def test_a_stream_goes_on_while_a_tower_is_stuck(saved, monkeypatch):
    folder, processor = saved("llava")
    expected, tower = reference_reply(folder, processor, ONE), transformers.CLIPVisionModel.forward
    has_begun, may_end = threading.Event(), threading.Event()

    def stuck(*arguments, **keywords):
        has_begun.set()
        assert may_end.wait(60)
        return tower(*arguments, **keywords)

    async def both(llm):
        seeing = asyncio.create_task(llm.achat(ONE, **GREEDY))
        assert await asyncio.to_thread(has_begun.wait, 60)
        assert len((await llm.achat(TEXT, **GREEDY | {"max_new_tokens": 2})).token_ids) == 2
        may_end.set()
        return await seeing

    monkeypatch.setattr(transformers.CLIPVisionModel, "forward", stuck)
    with opened(folder) as llm:
        assert_same_reply(asyncio.run(both(llm)), expected)


def test_abandoned_work_ends_at_its_next_module():
    module = torch.nn.Identity()
    make_pausable(module)
    thread = PausingThread(lambda: any(module(False) for _ in iter(int, 1)))
    pieces = thread.pieces()
    next(pieces)
    pieces.close()
    thread.join(60)
    assert not thread.is_alive()


def test_refusals(saved):
    with opened(saved("paligemma")[0]) as llm, pytest.raises(UnsupportedError, match="only about an image"):
        llm("Hello")
    with opened(saved("llava")[0], max_model_len=64) as llm, pytest.raises(ContextLengthError, match="first 8 images"):
        llm.chat(asking(*PICTURES * 4))


@pytest.mark.skipif(importlib.util.find_spec("torchvision"), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so_and_text_still_works(saved, tmp_path):
    folder = shutil.copytree(saved("llava")[0], tmp_path / "model")
    file = folder / "processor_config.json"
    file.write_text(file.read_text().replace("LlavaImageProcessor", "Lfm2VlImageProcessor"))
    with opened(folder) as llm:
        assert len(llm.chat(TEXT, **GREEDY).token_ids) == 5
        with pytest.raises(MissingDependencyError, match=r"need torchvision: run `.* install torchvision \S*torch=="):
            llm.chat(ONE)


def test_a_processors_own_code_runs_only_if_it_is_trusted(saved, tmp_path):
    folder, mark = shutil.copytree(saved("llava")[0], tmp_path / "model"), tmp_path / "ran"
    code = f"import transformers\nopen({str(mark)!r}, 'w').close()\nclass Own(transformers.LlavaProcessor): pass\n"
    (folder / "own.py").write_text(code)
    file = folder / "processor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": {"AutoProcessor": "own.Own"}}))
    for is_trusted in (False, True):
        with opened(folder, trust_remote_code=is_trusted) as llm:
            assert len(llm.chat(ONE, **GREEDY).token_ids) == 5
        assert mark.exists() == is_trusted
