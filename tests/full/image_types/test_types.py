"""Many of transformers' image models, each as a tiny random checkpoint against its own processor and `generate`."""

import pytest

from openllm import LLM
from openllm_core.exceptions import ValidationError
from tests.support.processors import GREEDY, PICTURES, QUESTION, RECIPES, asking, check_chat, image_checkpoint

ONE_IMAGE = ("blip", "blip-2", "florence2", "git", "got_ocr2", "instructblip", "kosmos-2")


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # From GLM's processor.
@pytest.mark.parametrize("model_type", RECIPES)
def test_its_replies_are_those_of_transformers(model_type, tmp_path):
    processor = image_checkpoint(tmp_path, model_type)
    two = asking("A", PICTURES[0], "and", PICTURES[1], QUESTION)
    runner = "paged" if model_type == "idefics3" else "auto"  # Or its tower would be fused.
    with LLM(str(tmp_path), runner=runner, threads=1, kv_cache_size="64MiB") as llm:
        check_chat(llm, tmp_path, processor, asking(PICTURES[0], QUESTION))
        if model_type in ONE_IMAGE:
            with pytest.raises(ValidationError, match="image"):
                llm.chat(two, **GREEDY)
        else:
            check_chat(llm, tmp_path, processor, two)
