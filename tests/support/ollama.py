"""Models in a folder that is laid out as Ollama's is."""

import hashlib
import json

import gguf

from openllm.store.references import OllamaReference
from tools.fuzz.gguf_files import tiny_llama

TEMPLATE = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
LIBRARY = f"{OllamaReference().host}/library"


def weights(template=TEMPLATE, seed=0):
    model = tiny_llama(has_merges=True, seed=seed)
    model.metadata.update({"tokenizer.chat_template": template} if template else {})
    return model.encode()


def coder_weights():
    """With Codestral's tokens for a gap, and no chat template."""
    model = tiny_llama(has_merges=True)
    model.metadata["tokenizer.ggml.merges"] = ["a b"]
    for place, token in [(0, "[PREFIX]"), (-1, "[SUFFIX]")]:
        model.metadata["tokenizer.ggml.tokens"][place] = token
        model.metadata["tokenizer.ggml.token_type"][place] = gguf.TokenType.CONTROL
    return model.encode()


def pull_into(folder, place=f"{LIBRARY}/tiny/latest", **contents):
    """Keywords are layers, by their kinds. The result is the manifest."""
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    layers = []
    for kind, content in ({"model": weights(), "license": b"MIT", "template": b"{{ .Prompt }}"} | contents).items():
        if content is not None:
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (folder / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := folder / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return manifest
