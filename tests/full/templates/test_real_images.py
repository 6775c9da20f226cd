"""Real chat templates show every image, and those of models that see write what transformers makes them write."""

import random
import re

import pytest
import transformers

from openllm.text.images.picture import Picture
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation
from openllm.text.tokenizers.light import load_light_tokenizer
from tests.support.llama_cpp_source import chat_templates
from tests.support.models import SMOLLM, checkpoint
from tests.support.pictures import check_that_no_image_is_lost, shade, turn

TEMPLATES = {name: text for name, text in chat_templates().items() if not re.search("tts|ASR|translate", name)}
PLACEHOLDERS = {
    "Qwen3.5-4B": "<|image_pad|>",
    "google-gemma-4-31B-it": "<|image|>",
    "LFM2.5-VL": "<image>",
    "muse-spark": "<|patch|>",
}
SHAPES = ["S U", "S U A U U", "S A U S", "U C1 R1", "S U A12 R2 R1 A U", "U C1 R1 U A U"]
CONSTANTS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def format_of():
    tokenizer = load_light_tokenizer(checkpoint(SMOLLM))

    def make(name):
        chat_format = ChatFormat({"default": TEMPLATES[name]}, CONSTANTS, tokenizer)
        chat_format.image_placeholder = lambda: PLACEHOLDERS.get(name, "<|picture|>")
        return chat_format

    return make


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_image_is_lost_in_any_turn(format_of, name):
    chat_format, rng = format_of(name), random.Random(0)
    for shape in SHAPES * 3:
        check_that_no_image_is_lost(chat_format, shape, rng)


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_the_prompt_is_that_of_transformers(format_of, name):
    picture = Picture(shade(0))
    messages = [
        {"role": "system", "content": "Be brief."},
        turn(picture, " What is this? "),
        {"role": "assistant", "content": "Night."},
        turn("And\n", picture, picture, "\nthese?"),
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM), **CONSTANTS)
    expected = theirs.apply_chat_template(
        messages, chat_template=TEMPLATES[name], add_generation_prompt=True, tokenize=False
    )
    assert format_of(name).render(Conversation.read(messages)) == expected
