"""A replica that replaces another loads the same weights, or none."""

import contextlib
import shutil

import pytest

from tests.full.ray.clusters import PATH, Cluster, Replicated, replicas_under
from tests.support.models import SMOLLM
from tests.support.server import PATIENCE, eventually
from tests.support.tiny import tiny_checkpoint

BODY = {"prompt": "Once upon a time", "max_tokens": 6, "temperature": 0}


@pytest.mark.parametrize("is_joined", [True, False], ids=["joined", "own"])
def test_a_folder_that_has_changed_is_not_served(tmp_path, is_joined):
    old, new = (tiny_checkpoint(tmp_path / str(seed), "llama", tokenizer=SMOLLM, seed=seed) for seed in (0, 1))
    folder = shutil.copytree(old, tmp_path / "model")
    with contextlib.ExitStack() as stack:
        if is_joined:
            cluster = stack.enter_context(contextlib.closing(Cluster(tmp_path)))
            cluster.wait_until_up()
            server = stack.enter_context(cluster.serve(model_id=folder, replicas=1, threads=1))
        else:
            cluster = server = stack.enter_context(Replicated(tmp_path, folder, replicas=1, threads=1))
        text = server.http.post(PATH, json=BODY).json()["choices"][0]["text"]
        shutil.copyfile(new / "model.safetensors", folder / "model.safetensors")
        replicas_under(cluster.process)[0].kill()
        eventually(lambda: f"This server began with {folder}" in server.log(), PATIENCE)
        shutil.copyfile(old / "model.safetensors", folder / "model.safetensors")
        eventually(lambda: server.http.get("/readyz").status_code == 200, PATIENCE)
        assert server.http.post(PATH, json=BODY).json()["choices"][0]["text"] == text
