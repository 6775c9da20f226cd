"""Models that see go through llama.cpp's own converter, and must then equal their checkpoints."""

import json
import shutil

import pytest
from PIL import Image, ImageDraw

from openllm import LLM
from openllm.models.gguf.mmproj import open_mmproj
from tests.support.mmproj import CASES, as_published, convertible_checkpoint, text_error, tower_error
from tests.support.models import checkpoint


@pytest.mark.parametrize("name", CASES)
def test_a_random_model_matches_its_checkpoint(name, tmp_path, converter):
    folder = convertible_checkpoint(tmp_path / "model", name)
    copy = as_published(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"] | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    tokens = [*sorted(ids, key=ids.get), *(f"[{number}]" for number in range(len(ids), 320))]
    (copy / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
    converter(copy, model := tmp_path / "model.gguf", "ALL_F32", tokens=tokens)
    assert text_error(folder, model) < 1e-4
    # Gemma 3's projection is in F16 whatever is asked for.
    kinds = {
        "ALL_F32": 1e-3 if name == "gemma3" else 1e-5,
        "MOSTLY_F16": 5e-3,
        "MOSTLY_BF16": 0.03,
        "MOSTLY_Q8_0": 0.06,
    }
    for kind, tolerance in kinds.items():
        converter(copy, mmproj := tmp_path / f"mmproj-{kind}.gguf", kind, mmproj=True)
        assert tower_error(folder, model, mmproj) < tolerance, kind
    assert open_mmproj(model, mmproj).open_checkpoint().quantized


def test_smolvlm_reads_a_word_as_its_checkpoint_does(tmp_path, converter):
    folder = shutil.copytree(checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "model", symlinks=False)
    settings = json.loads((file := folder / "preprocessor_config.json").read_bytes())
    file.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))  # One tile.
    converter(folder, model := tmp_path / "SmolVLM-F16.gguf", "MOSTLY_F16", with_vocabulary=True)
    converter(folder, tmp_path / "mmproj-SmolVLM-F16.gguf", "MOSTLY_F16", mmproj=True)
    converter(folder, tmp_path / "mmproj-SmolVLM-Q8_0.gguf", "MOSTLY_Q8_0", mmproj=True)
    picture = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(picture).text((200, 100), "ORANGE", "black", anchor="mm", font_size=80)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What word is written here?"}]

    def answer(model_id, **settings):
        with LLM(str(model_id), temperature=0, max_model_len=256, max_new_tokens=12, **settings) as llm:
            messages = [{"role": "user", "content": content}]
            return llm.tokenize_chat(messages), llm.chat(messages).text

    expected = answer(folder)
    assert "orange" in expected[1].lower()
    assert answer(model) == expected
    assert "orange" in answer(model, mmproj="mmproj-SmolVLM-Q8_0.gguf")[1].lower()
