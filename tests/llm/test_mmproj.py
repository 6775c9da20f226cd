"""A GGUF model with its mmproj. Real converters' files are in `tests/full/gguf` and `tests/full/ollama`."""

import random
import re

import gguf
import numpy as np
import pytest

from openllm import LLM, store
from openllm.models.gguf.mmproj import open_mmproj
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.store.conftest import home  # noqa: F401
from tests.support.ollama import pull_into
from tests.support.towers import noise, seeing_checkpoint
from tools.fuzz.gguf_files import Contents, spoilt, stored, tiny_llama

TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"
)
SIZES = {"embedding_length": 32, "block_count": 1, "attention.head_count": 2, "image_size": 16, "patch_size": 4}


def with_tokens(model, *tokens):
    keys = model.metadata
    keys["tokenizer.ggml.tokens"] += tokens
    for name, value in (("token_type", gguf.TokenType.CONTROL), ("scores", 0)):
        keys[f"tokenizer.ggml.{name}"] = np.append(keys[f"tokenizer.ggml.{name}"], [value] * len(tokens))
    table = stored(np.random.default_rng(0).normal(0, 0.125, (len(keys["tokenizer.ggml.tokens"]), 64)))
    model.tensors.update({"token_embd.weight": table, "output.weight": table})
    return model


def smolvlm():
    model = with_tokens(tiny_llama("F32"), "<image>", "<fake_token_around_image>", "<global-img>")
    model.metadata["tokenizer.chat_template"] = TEMPLATE
    return model


def siglip(type_name="F32"):
    rng = np.random.default_rng(0)
    shapes = {f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "out")}
    shapes |= {"blk.0.ffn_up": (64, 32), "blk.0.ffn_down": (32, 64), "patch_embd": (32, 3, 4, 4)}
    shapes |= dict.fromkeys(("blk.0.ln1", "blk.0.ln2", "post_ln"), (32,))
    tensors = {"v.position_embd.weight": stored(rng.normal(size=(16, 32)))}
    for name, shape in shapes.items():
        tensors[f"v.{name}.weight"] = stored(rng.normal(0, 0.3, shape), type_name if len(shape) == 2 else "F32")
        tensors[f"v.{name}.bias"] = stored(rng.normal(0, 0.1, shape[0]))
    return tensors


def mmproj(type_name="F32"):
    sizes = SIZES | {"projection_dim": 64, "projector.scale_factor": 2, "preproc_image_size": 16}
    metadata = {"general.architecture": "clip", "clip.projector_type": "idefics3"}
    projection = {"mm.model.fc.weight": stored(np.random.default_rng(1).normal(size=(64, 128)), type_name)}
    return Contents(
        metadata | {f"clip.vision.{key}": size for key, size in sizes.items()}, siglip(type_name) | projection
    )


def about(seed):
    return [
        {"role": "user", "content": [{"type": "image", "image": noise(20, 12, seed)}, {"type": "text", "text": "ab"}]}
    ]


def answer(model_id, seed=0, **settings):
    with LLM(str(model_id), temperature=0, max_new_tokens=8, threads=1, **settings) as llm:
        return llm.chat(about(seed), logprobs=1).logprobs


@pytest.fixture
def model(tmp_path):
    return smolvlm().write(tmp_path / "tiny-F32.gguf")


def test_it_sees_by_the_file_beside_it_or_by_ollamas_layer(model, tmp_path, monkeypatch):
    mmproj().write(tmp_path / "mmproj-F32.gguf")
    assert (expected := answer(model)) != answer(model, seed=1)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    pull_into(tmp_path / "ollama", model=smolvlm().encode(), projector=mmproj().encode())
    assert answer("ollama:tiny") == expected

    early, other = mmproj(), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {re.sub("ffn_[a-z]+", lambda at: other[at[0]], name): each for name, each in early.tensors.items()}
    assert answer(model, mmproj=str(early._replace(tensors=swapped).write(tmp_path / "early.gguf"))) == expected


@pytest.mark.parametrize(("type_name", "tolerance"), [("F16", 1e-3), ("BF16", 1e-2), ("Q8_0", 2e-2)])
def test_each_type_gives_the_same_weights(model, tmp_path, type_name, tolerance):
    files = (mmproj(each).write(tmp_path / f"{each}.gguf") for each in ("F32", type_name))
    exact, rounded = (open_mmproj(model, file).open_checkpoint() for file in files)
    for name, shape in exact.shapes.items():
        matrix = rounded.quantized.get(name.removesuffix(".weight"))
        found = np.vstack([*matrix.widened_slabs(range(shape[0]))]) if matrix else rounded.read(name)
        assert np.abs(found.astype(np.float32) - exact.read(name)).max() <= tolerance * np.abs(exact.read(name)).max()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda file: file.metadata.update({"clip.projector_type": "pixtral"}), "of the kind 'pixtral'"),
        (lambda file: file.metadata.update({"clip.projector_type": "gemma3"}), "for a gemma3 model, and this one is"),
        (lambda file: file.metadata.update({"clip.vision.projection_dim": 96}), "of width 96, and this one has 64"),
        (lambda file: file.metadata.update({"general.architecture": "llama"}), "is no mmproj"),
        (lambda file: file.metadata.update({"clip.has_vision_encoder": False}), "the file has none"),
        (lambda file: file.metadata.pop("clip.vision.patch_size"), "damaged: it has no clip.vision.patch_size"),
        (lambda file: file.tensors.pop("v.post_ln.bias"), "damaged: it lacks the tensor v.post_ln.bias"),
        (lambda file: file.tensors.update({"v.pre_ln.weight": stored(np.ones(32))}), "has the tensor 'v.pre_ln"),
        (lambda file: file.tensors.update({"mm.model.fc.weight": stored(np.ones((128, 64)))}), r"shape \(128, 64\)"),
    ],
)
def test_an_unfit_file_is_refused_with_its_reason(model, tmp_path, spoil, reason):
    spoil(file := mmproj())
    with pytest.raises(UnsupportedError, match=f"other.gguf .*{reason}"):
        open_mmproj(model, file.write(tmp_path / "other.gguf"))


def test_a_model_without_the_tokens_does_not_fit(tmp_path):
    with pytest.raises(UnsupportedError, match="token <image>, which this one lacks"):
        open_mmproj(tiny_llama().write(tmp_path / "m.gguf"), mmproj().write(tmp_path / "mmproj.gguf"))


@pytest.mark.parametrize(
    ("content", "reason"),
    [(mmproj().encode()[:-100], "mmproj.gguf is damaged"), (b"", "is damaged"), (None, "no mmproj file.*--mmproj")],
    ids=["cut", "empty", "missing"],
)
def test_without_a_tower_it_serves_text_and_says_why(model, content, reason):
    if content is not None:
        model.with_name("mmproj.gguf").write_bytes(content)
    with LLM(str(model), max_new_tokens=2, threads=1) as llm:
        assert llm.generate("ab").outputs[0].token_ids
        with pytest.raises(UnsupportedError, match=reason):
            llm.chat(about(0))


def test_a_checkpoint_that_was_stored_without_its_processor_says_so(tmp_path):
    (seeing_checkpoint(tmp_path / "model", "idefics3") / "preprocessor_config.json").unlink()
    with pytest.raises(UnsupportedError, match=r"lacks its preprocessor_config\.json: import it again"):
        LLM(store.import_model(tmp_path / "model").tag).tokenize_chat(about(0))


def test_an_mmproj_of_any_name_is_no_model(tmp_path):
    with pytest.raises(ModelLoadError, match="an mmproj, and no language model"):
        LLM(str(mmproj().write(tmp_path / "tower.gguf"))).generate("ab")


def test_a_spoilt_file_is_read_or_refused_in_one_line(model, tmp_path):
    rng, refusals = random.Random(0), []
    for _ in range(200):
        (file := tmp_path / "mmproj.gguf").write_bytes(spoilt(rng, mmproj("Q8_0")))
        try:
            open_mmproj(model, file).open_checkpoint()
        except UnsupportedError as error:
            refusals.append(str(error))
    assert 50 < len(refusals) < 200
    assert not [each for each in refusals if "\n" in each]


def test_ollamas_gemma_3_needs_no_template_and_no_token_for_an_image(tmp_path, monkeypatch):
    llama = with_tokens(
        tiny_llama("F32"), "<pad>", "<start_of_image>", "<end_of_image>", "<start_of_turn>", "<end_of_turn>"
    )
    keys = {key.replace("llama.", "gemma3."): value for key, value in llama.metadata.items() if "epsilon" not in key}
    keys |= {f"gemma3.vision.{key}": size for key, size in SIZES.items()}
    keys |= {"general.architecture": "gemma3", "gemma3.mm.tokens_per_image": 4, "gemma3.attention.sliding_window": 8}
    norms = {"attn_q_norm": 16, "attn_k_norm": 16, "post_attention_norm": 64, "post_ffw_norm": 64}
    tensors = llama.tensors | {
        f"blk.{at}.{name}.weight": stored(np.ones(norms[name])) for name in norms for at in (0, 1)
    }
    spellings = {"embd": "embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "attn_out": "attn_output"}
    spellings |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    for name, tensor in siglip().items():
        tensors[re.sub("|".join(map(re.escape, spellings)), lambda at: spellings[at[0]], name)] = tensor
    tensors["mm.mm_soft_emb_norm.weight"] = stored(np.ones(32))
    tensors["mm.mm_input_projection.weight"] = stored(np.random.default_rng(1).normal(size=(32, 64)))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pull_into(tmp_path, model=Contents(keys, tensors).encode(), system=b"b")

    llm = LLM("ollama:tiny")
    image = f"\n\n<start_of_image>{'<pad>' * 4}<end_of_image>\n\n"
    prompt = f"<s><start_of_turn>user\nb\n\n{image}ab<end_of_turn>\n<start_of_turn>model\n"
    assert llm.detokenize(llm.tokenize_chat(about(0))) == prompt
    assert answer("ollama:tiny") != answer("ollama:tiny", seed=1)
