"""SmolVLM on vLLM, against transformers."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from openllm import LLM
from openllm_core.backend import PromptImage, Request
from openllm_core.exceptions import UnsupportedError
from openllm_core.generation import GenerationConfig
from tests.support.models import checkpoint
from tests.support.processors import GREEDY, asking, assert_same_reply, reference_reply


def word(text):
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((60, 200), text, fill="black", font_size=110)
    return picture


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its processor makes one tile of an image."""
    source, folder = checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path_factory.mktemp("smolvlm")
    shutil.copytree(source, folder, dirs_exist_ok=True)
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 512}}))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(str(folder), backend="vllm", kv_cache_size="256MiB", max_model_len=1024, max_num_seqs=4) as llm:
        yield llm


def test_it_reads_a_word_as_transformers_does_and_keeps_images_and_salts_apart(llm, folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    tiger, piano = (asking(word(text), "Which word is written here? " * 12) for text in ("TIGER", "PIANO"))
    first = llm.chat(tiger, **GREEDY)
    assert_same_reply(first, reference_reply(folder, processor, tiger), tolerance=0.05)
    assert "tiger" in first.text.lower()
    assert llm.chat(tiger, **GREEDY).usage.cached_tokens == 128
    other, salted = llm.chat(piano, **GREEDY), llm.chat(tiger, **GREEDY, cache_salt="another")
    assert "piano" in other.text.lower()
    assert (other.usage.cached_tokens, salted.usage.cached_tokens, salted.text) == (0, 0, first.text)


def test_a_prompt_is_scored_with_its_image(llm, folder):
    messages = asking(word("TIGER"), "The word is TIGER.")
    output = llm.generate(llm.render_chat(messages), max_new_tokens=1, prompt_logprobs=0)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(messages, **options)
    token_ids = inputs["input_ids"][0].tolist()
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        rows = model(**inputs).logits[0].log_softmax(-1)
    assert (output.prompt_token_ids, len(output.prompt_logprobs)) == (token_ids, len(token_ids))
    after = range(len(token_ids) - 10, len(token_ids))
    ours = [output.prompt_logprobs[at][token_ids[at]] for at in after]
    np.testing.assert_allclose(ours, [rows[at - 1, token_ids[at]] for at in after], atol=0.05)


def test_our_tokens_count_where_vllm_would_make_others_around_an_image(llm):
    tiger = word("TIGER")
    messages = asking(tiger, "Which word is written here?")
    token_ids, bare_ids = llm.tokenize_chat(messages), llm.tokenize(str(llm.render_chat(messages)))
    start = bare_ids.index(llm.tokenize("<image>", add_special_tokens=False)[0])
    end = start + 1 + len(token_ids) - len(bare_ids)
    longer = [*token_ids[:start], *bare_ids[start : start + 1]]
    image = PromptImage(digest=b"tiger", start=start, end=end, placeholder=longer, picture=lambda: tiger, inputs={})
    config = GenerationConfig(max_new_tokens=5, temperature=0)

    async def answer(ids):
        stream = await llm._loader.pipeline().backend.submit(
            Request(id="", token_ids=ids, config=config, images=[image])
        )
        return [token_id async for event in stream for token_id in event.token_ids]

    assert asyncio.run(answer(token_ids)) == llm.chat(messages, **GREEDY).token_ids
    with pytest.raises(UnsupportedError, match="vLLM makes other tokens"):
        asyncio.run(answer([*token_ids[: start + 9], bare_ids[0], *token_ids[start + 10 :]]))
