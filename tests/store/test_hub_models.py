"""What is downloaded, and where it ends up."""

import json

import bentoml
import huggingface_hub
import pytest

from openllm import store
from openllm_core import ModelLoadError, NotFoundError, ValidationError
from tests.support.store import model_files, read_files, start_python, weights


def shards(stem, suffix):
    parts = {f"{stem}-0000{number}-of-00002.{suffix}": weights(number) for number in (1, 2)}
    index = {"weight_map": {f"layer.{number}": name for number, name in enumerate(parts)}}
    return parts | {f"{stem}.{suffix}.index.json": json.dumps(index).encode()}


def test_only_the_needed_files_are_downloaded(hub):
    clutter = ["README.md", "pytorch_model.bin", "tf_model.h5", "consolidated.safetensors", "onnx/config.json"]
    clutter += ["trainer_state.json", "training_args.bin", "modeling.py", "model.Q4_0.gguf"]
    needed = model_files() | {"chat_template.jinja": b"t", "additional_chat_templates/tool_use.jinja": b"u"}
    sha = hub.add("Org/Model", needed | dict.fromkeys(clutter, b"x"))
    model = store.resolve("Org/Model")
    assert model.tag == f"safetensors-org--model:{sha}"
    assert read_files(model.path) == needed
    assert {name for name, _ in hub.downloads} == needed.keys()
    assert bentoml.models.get(model.tag).path == str(model.path)


@pytest.mark.parametrize("cached_revision", ["main", "older"])
def test_weights_lie_on_disk_once_and_are_fetched_once(hub, cached_revision):
    hub.add("org/model", model_files())
    hub.add("org/model", model_files() | {"README.md": b""}, revision="older")
    cached = huggingface_hub.hf_hub_download("org/model", "model.safetensors", revision=cached_revision)
    model = store.resolve("org/model")
    assert (model.path / "model.safetensors").samefile(cached)
    assert not (model.path / "model.safetensors").is_symlink()
    hub.downloads.clear()
    assert store.resolve("org/model") == store.import_model("org/model") == store.resolve(model.tag) == model
    assert hub.downloads == []


def test_a_commit_that_keeps_the_weights_shares_them(hub):
    hub.add("org/model", model_files())
    old = store.resolve("org/model")
    hub.add("org/model", model_files() | {"config.json": b'{"new": 1}'})
    new = store.import_model("org/model")
    assert new.tag != old.tag
    assert new.files.cache_dir != old.files.cache_dir
    assert (new.path / "model.safetensors").samefile(old.path / "model.safetensors")


@pytest.mark.parametrize(("serialisation", "kind"), [(None, "safetensors"), ("legacy", "legacy")])
def test_shards_of_one_serialisation(hub, serialisation, kind):
    both = {"safetensors": shards("model", "safetensors"), "legacy": shards("pytorch_model", "bin")}
    hub.add("org/model", {"config.json": b"{}"} | both["safetensors"] | both["legacy"])
    model = store.resolve("org/model", serialisation=serialisation)
    assert model.format == kind
    assert read_files(model.path) == {"config.json": b"{}"} | both[kind]


def test_legacy_weights_are_taken_when_there_are_no_others(hub):
    hub.add("org/old", {"config.json": b"{}", "pytorch_model.bin": weights()})
    with pytest.raises(ModelLoadError, match="no safetensors weights: use --serialisation legacy"):
        store.resolve("org/old", serialisation="safetensors")
    assert store.resolve("org/old").format == "legacy"
    with pytest.raises(ValidationError, match="one of safetensors, legacy"):
        store.resolve("org/old", serialisation="pickle")


def test_the_stored_version_stays_until_it_is_imported_again(hub):
    hub.add("org/model", model_files(0))
    first = store.resolve("org/model")
    hub.add("org/model", model_files(1))
    hub.requests.clear()
    assert (store.resolve("org/model"), store.make_tag("org/model"), hub.requests) == (first, first.tag, [])
    second = store.import_model("org/model")
    assert read_files(second.path) == model_files(1)
    assert store.resolve("org/model") == second
    hub.add("org/model", model_files(0))  # The change is taken back.
    assert store.import_model("org/model").tag == store.resolve("org/model").tag == first.tag


def test_a_variable_makes_every_start_follow_the_hub(hub, monkeypatch):
    monkeypatch.setenv("OPENLLM_USE_LOCAL_LATEST", "0")
    for seed in (0, 1):
        hub.add("org/model", model_files(seed))
        assert read_files(store.resolve("org/model").path) == model_files(seed)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "m-Q8_0.gguf"])
def test_a_version_stays_in_any_format_and_when_its_code_is_added(hub, name):
    hub.add("org/model", {"config.json": b"{}", name: weights(0), "modeling.py": b"old"})
    first = store.resolve("org/model")
    hub.add("org/model", {"config.json": b"{}", name: weights(1), "modeling.py": b"new"})
    assert store.resolve("org/model").tag == store.resolve("org/model", trust_remote_code=True).tag == first.tag
    assert first.format == "gguf" or (first.path / "modeling.py").read_bytes() == b"old"


def test_an_adapter_stays_until_it_is_imported_again(hub):
    versions = [{"adapter_config.json": b"{}", "adapter_model.safetensors": weights(seed)} for seed in (0, 1)]
    for files in versions:
        hub.add("org/lora", files)
        assert read_files(store.resolve_adapter("org/lora")) == versions[0]
    store.import_model("org/lora")
    assert read_files(store.resolve_adapter("org/lora")) == versions[1]


def test_revisions(hub):
    hub.add("org/model", model_files(0))
    sha = hub.add("org/model", model_files(1), revision="step100")
    early = store.resolve("org/model:step100")
    assert read_files(early.path) == model_files(1)
    assert store.resolve("org/model", model_version="step100") == early
    assert read_files(store.resolve("org/model").path) == model_files(0)
    hub.requests.clear()
    assert store.resolve(f"org/model:{sha[:8]}") == early
    assert hub.requests == [], "a commit never changes, so the hub is not asked"
    with pytest.raises(NotFoundError, match="no revision 'step200'"):
        store.resolve("org/model:step200")
    with pytest.raises(ValidationError, match="give one"):
        store.resolve("org/model:step100", model_version="main")


def test_sentence_transformers_modules(hub):
    modules = json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]).encode()
    needed = model_files() | {"modules.json": modules, "1_Pooling/config.json": b"{}", "2_Dense/config.json": b"{ }"}
    needed["2_Dense/pytorch_model.bin"] = weights(5)
    hub.add("org/embedder", needed | {"openvino/config.json": b"x"})
    assert read_files(store.resolve("org/embedder").path) == needed


def test_code_comes_only_when_it_is_trusted(hub):
    hub.add("org/model", model_files() | {"modeling.py": b"pass"})
    model = store.resolve("org/model")
    assert not (model.path / "modeling.py").exists()
    assert store.resolve("org/model", trust_remote_code=True).tag == model.tag
    assert (model.path / "modeling.py").exists()


def test_a_family_that_needs_its_code_is_refused_before_the_download(hub):
    with pytest.raises(ModelLoadError, match="--trust-remote-code"):
        store.resolve("baichuan")
    assert hub.requests == []


def test_a_family_name_is_its_default_model(hub):
    hub.add("facebook/opt-1.3b", model_files())
    assert store.resolve("opt").model_id == "facebook/opt-1.3b"


def test_adapters(hub):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": weights(), "chat_template.jinja": b"t"}
    hub.add("org/lora", adapter | {"adapter_model.bin": b"x", "checkpoint-1/adapter_config.json": b"x"})
    hub.add("org/model", model_files())
    assert read_files(store.resolve_adapter("org/lora")) == adapter
    with pytest.raises(ModelLoadError, match=r"is an adapter.*--adapter-id"):
        store.resolve("org/lora")
    with pytest.raises(ModelLoadError, match="not a PEFT adapter"):
        store.resolve_adapter("org/model")


GGUF = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-bf16.gguf", "m-f16.gguf", "mmproj-f16.gguf"]
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", GGUF[:1]), (":q4_k", GGUF[1:2]), (":F16", GGUF[3:4]), (":m-bf16.gguf", GGUF[2:3]), (":Q8_0", SPLIT)],
)
def test_one_gguf_quantisation(hub, monkeypatch, suffix, expected):
    hub.add("org/m-GGUF", {name: weights(seed, 100) for seed, name in enumerate(GGUF + SPLIT)})
    model = store.resolve(f"org/m-GGUF{suffix}")
    assert [name for name, _ in hub.downloads] == [*expected, GGUF[-1]]
    assert model.path.as_posix().endswith(expected[0])
    other = store.resolve("org/m-GGUF:BF16")
    assert (other.tag == model.tag) == (expected == GGUF[2:3])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert store.resolve(f"org/m-GGUF{suffix}") == model


WHOLE, THIRDS = ["m-Q8_0.gguf"], [f"m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (WHOLE + THIRDS, WHOLE),
        (SPLIT + THIRDS, SPLIT),
        (SPLIT[:1] + THIRDS, THIRDS),
        ([*WHOLE, "old/m-Q8_0.gguf"], WHOLE),
    ],
)
def test_a_gguf_that_is_there_twice_is_fetched_once(hub, names, expected):
    hub.add("org/m-GGUF", {name: weights(seed, 100) for seed, name in enumerate(names)})
    assert store.resolve("org/m-GGUF").path.as_posix().endswith(expected[0])
    assert [name for name, _ in hub.downloads] == expected


def test_a_stored_quantisation_does_not_pass_for_the_default_one(hub):
    hub.add("org/m-GGUF", {name: weights(seed, 100) for seed, name in enumerate(GGUF)})
    store.resolve("org/m-GGUF:F16")
    assert store.resolve("org/m-GGUF").path.name == "m-Q4_K_M.gguf"


def test_a_missing_quantisation_lists_those_there_are(hub):
    hub.add("org/m-GGUF", dict.fromkeys(GGUF[:2], b"x"))
    with pytest.raises(NotFoundError, match="no Q2_K: name one of m-Q4_K, m-Q4_K_M"):
        store.resolve("org/m-GGUF:Q2_K")


def test_long_ids_get_valid_and_distinct_tags(hub):
    ids = [f"org/{'Long' * 20}-{ending}" for ending in "ab"]
    for repo_id in ids:
        hub.add(repo_id, model_files())
    assert len({bentoml.Tag.from_str(store.resolve(repo_id).tag).name for repo_id in ids}) == 2


def test_make_tag_downloads_no_weights(hub):
    hub.add("org/model", model_files())
    tag = store.make_tag("org/model")
    assert (hub.downloads, store.list_models()) == ([], [])
    assert store.import_model("org/model").tag == tag


def test_a_stored_model_resolves_without_bentoml_or_the_hub_client(hub):
    hub.add("org/model", model_files())
    store.resolve("org/model")
    code = "import sys; store.resolve('org/model'); print({'bentoml', 'huggingface_hub'} & set(sys.modules))"
    assert start_python(code).communicate() == ("set()\n", "")
