"""Many of transformers' image models, each as a tiny random checkpoint against its own processor and `generate`."""

import pytest
import transformers

from openllm import LLM
from openllm_core.exceptions import ValidationError
from tests.support.processors import GREEDY, PICTURES, QUESTION, RECIPES, asking, check_chat, image_checkpoint

ONE_IMAGE = ("blip", "blip-2", "florence2", "git", "got_ocr2", "instructblip", "kosmos-2")
NEED_TORCHVISION = ("cohere2_vision", "lfm2_vl", "llama4", "minicpmv4_6", "mistral3", "video_llava")


@pytest.mark.parametrize("model_type", RECIPES)
def test_its_replies_are_those_of_transformers(model_type, tmp_path):
    if model_type in NEED_TORCHVISION and not transformers.utils.is_torchvision_available():
        pytest.skip("Its processor needs torchvision.")
    processor = image_checkpoint(tmp_path, model_type)
    two = asking("A", PICTURES[0], "and", PICTURES[1], QUESTION)
    with LLM(str(tmp_path), threads=1, kv_cache_size="64MiB") as llm:
        check_chat(llm, tmp_path, processor, asking(PICTURES[0], QUESTION))
        if model_type in ONE_IMAGE:
            with pytest.raises(ValidationError, match="image"):
                llm.chat(two, **GREEDY)
        else:
            check_chat(llm, tmp_path, processor, two)
