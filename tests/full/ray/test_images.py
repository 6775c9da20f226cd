"""The front lets a body past the cap for text only because its replicas see."""

from openllm.server.limits import MAX_BODY_BYTES
from tests.full.ray.clusters import Replicated
from tests.support.sight import CHAT, GREEDY, SIGN, chat_body, encoded, one_tile_smolvlm, says_it


def test_a_large_image_reaches_a_replica(tmp_path):
    large = encoded(SIGN + bytes(MAX_BODY_BYTES))
    with Replicated(tmp_path, one_tile_smolvlm(tmp_path / "smolvlm"), replicas=1, **GREEDY) as server:
        assert says_it(server.http.post(CHAT, json=chat_body(large)).json()["choices"][0]["message"]["content"])
        assert server.http.post("/v1/completions", json={"prompt": large}).status_code == 413
        server.process.terminate()
        server.process.wait()
