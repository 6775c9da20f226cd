"""One flag lets a checkpoint's own code run, in the tokenizer and in the embedder as in the model."""

import json
import shutil

import pytest

from tests.support.models import MINILM, checkpoint
from tests.support.server import PATIENCE, ServerProcess

OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class Tokenizer(transformers.GPT2Tokenizer): ...

class Config(transformers.BertConfig):
    model_type = "own"

class Model(transformers.BertModel):
    config_class = Config
"""


def with_own_code(source, folder, file_name, **changes):
    """A copy whose code leaves the file `ran` in it."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(folder / "ran")))
    (folder / file_name).write_text(json.dumps(json.loads((folder / file_name).read_bytes()) | changes))
    return folder


@pytest.fixture
def own_tokenizer(tiny, tmp_path):
    changes = {"tokenizer_class": "Tokenizer", "auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}
    return with_own_code(tiny, tmp_path / "decoder", "tokenizer_config.json", **changes)


@pytest.fixture
def own_embedder(tmp_path):
    changes = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    return with_own_code(checkpoint(MINILM), tmp_path / "encoder", "config.json", **changes)


def test_without_the_flag_none_runs(tiny, own_tokenizer, own_embedder, tmp_path):
    for model in (own_tokenizer, tiny):  # The first refusal ends a start, so the embedder's needs a plain model.
        with ServerProcess(model, embedding_model=own_embedder) as server:
            assert server.process.wait(PATIENCE) == 1
            assert "--trust-remote-code" in server.log()
    assert not list(tmp_path.glob("*/ran"))


def test_with_the_flag_all_of_it_runs(own_tokenizer, own_embedder, tmp_path):
    settings = {"embedding_model": own_embedder, "trust_remote_code": True}
    with ServerProcess(own_tokenizer, env={"HF_MODULES_CACHE": str(tmp_path / "modules")}, **settings) as server:
        assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
    assert len(list(tmp_path.glob("*/ran"))) == 2
