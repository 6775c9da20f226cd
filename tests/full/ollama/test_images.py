"""SmolVLM reads a word through the `ollama` package, from a catalog that has not loaded it yet."""

import ollama
import pytest

from tests.support.models import SMOLLM, checkpoint
from tests.support.pictures import drawn_word
from tests.support.server import CatalogProcess
from tests.support.sight import one_tile_smolvlm

QUESTION = "What word is in the picture?"


def test_the_package_sends_paths_and_bytes(tmp_path, client_of):
    drawn_word("HELLO").save(sign := tmp_path / "sign.png")
    (tmp_path / "models.toml").write_text(f"""
        [models.seer]
        model_id = '{one_tile_smolvlm(tmp_path / "seer")}'
        temperature = 0
        max_new_tokens = 12

        [models.blind]
        model_id = '{checkpoint(SMOLLM)}'
    """)
    with CatalogProcess(models_file=tmp_path / "models.toml", stored_models=False, memory_budget="3GiB") as server:
        client = client_of(server)
        assert {name: bool(model["images"]) for name, model in server.models().items()} == {
            "seer": True,
            "blind": False,
        }
        assert ["vision" in client.show(name).capabilities for name in ("seer", "blind")] == [True, False]

        text = client.chat("seer", [{"role": "user", "content": QUESTION, "images": [sign]}]).message.content
        assert "hello" in text.lower()
        parts = client.generate("seer", f"[img-0]{QUESTION}", images=[sign.read_bytes()], stream=True)
        assert "".join(part.response for part in parts) == text
        with pytest.raises(ollama.ResponseError, match="takes only text"):
            client.generate("blind", QUESTION, images=[sign])
