"""What goes into a Bento, up to the point where BentoML takes over."""

import json
import shutil
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

import openllm
from openllm.bundle import building, packing
from openllm.bundle.manifest import Manifest
from openllm.bundle.serving import settings_to_serve
from openllm.extras import requirements_of
from openllm.store import pins, resolve
from openllm_core import ModelLoadError, ValidationError
from tests.support.bentos import ADAPTER_FILES, contents, manifest_of
from tests.support.checkout import FOLDERS, ROOT
from tests.support.ollama import pull_into
from tests.support.store import model_files, read_files, write_files
from tools.fuzz.gguf_files import Contents, tiny_llama

FAMILY = """
import openllm

class ShopConfig(openllm.LLMConfig):
    __config__ = {{"default_id": "./My Model", "model_ids": ["./My Model"], "architecture": "X", "requirements": {!r}}}
    tone: str = openllm.LLMConfig.Field("dry")
    password: str = openllm.LLMConfig.Field("", secret=True)

class Shop(openllm.LLM):
    config_class = ShopConfig
"""


@pytest.fixture
def prepare(monkeypatch, tmp_path):
    """Build, but keep what BentoML would be given."""
    given = SimpleNamespace(source=tmp_path / "bento/src")

    def pack(source, tag, model_tags, requirements):
        shutil.rmtree(given.source, ignore_errors=True)
        shutil.copytree(source, given.source)
        vars(given).update(tag=tag, requirements=requirements, manifest=manifest_of(given.source.parent))

    def prepare(model_id, **settings):
        building.build({"model_id": model_id, **settings})
        return SimpleNamespace(**vars(given))

    monkeypatch.setattr(packing, "pack", pack)
    monkeypatch.setattr(packing, "install", lambda *arguments, **keywords: None)
    monkeypatch.setattr(pins, "_of_bento", {})
    yield prepare
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]


def test_our_wheels_hold_the_code_that_runs_and_nothing_of_its_installation(prepare, model):
    source = prepare(model).source
    for package, folder in FOLDERS.items():
        with zipfile.ZipFile(source / f"wheels/{package}-{version(package)}-py3-none-any.whl") as wheel:
            names = set(wheel.namelist())
        expected = {name for name in contents(ROOT / folder / "src") if "__pycache__" not in name}
        assert {name for name in names if ".dist-info/" not in name} == expected
        assert not {Path(name).name for name in names} & {"direct_url.json", "INSTALLER"}


def test_the_default_version_follows_the_contents(prepare, model):
    first, same, other = (prepare(model, top_k=k).tag for k in (1, 1, 2))
    write_files(Path(model), {"config.json": b"{ }"})
    assert first == same
    assert len({first, other, prepare(model, top_k=1).tag}) == 3


@pytest.mark.parametrize(
    ("model_id", "name"),
    [("Org/Qwen2.5-7B:main", "qwen2-5-7b"), ("a/b_.gguf", "b"), ("./模型/", "model"), ("x" * 54 + ".y", "x" * 54)],
)
def test_names(model_id, name):
    assert building.bento_name(model_id) == f"{name}-service"


def test_a_cpu_bento_names_the_cpu_build_and_pins_what_is_installed(prepare, model):
    lines = prepare(model, adapter_map=[str(write_files(Path("lora"), ADAPTER_FILES))]).requirements
    assert f'torch=={version("torch").partition("+")[0]}+cpu; sys_platform == "linux"' in lines
    assert {f"{name}=={version(name)}" for name in ("transformers", "numba", "peft")} <= set(lines)
    assert not [line for line in lines if line.startswith("bitsandbytes")]


def test_a_gpu_bento_is_built_with_no_gpu(prepare, model):
    lines = prepare(model, device="all", quantize="int4").requirements
    assert not [line for line in lines if "cpu" in line]
    assert f"bitsandbytes=={version('bitsandbytes')}" in lines


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_vllm_gets_its_plug_in_only_for_bitsandbytes(prepare, model, quantize):
    assert ("vllm-bnb-plugin" in prepare(model, backend="vllm", quantize=quantize).requirements) == bool(quantize)


def test_a_backend_need_not_be_installed_and_then_chooses_the_versions(prepare):
    Contents({"general.architecture": "rwkv7"}, {}).write(Path("tiny.Q8_0.gguf"))
    given = prepare("tiny.Q8_0.gguf")
    assert (given.manifest["settings"]["backend"], given.tag[:18]) == ("ggml", "tiny-q8-0-service:")
    assert set(requirements_of("ggml")) <= set(given.requirements)
    assert not [line for line in given.requirements if line.startswith("transformers")]


def test_a_class_brings_the_code_and_the_packages_that_it_imports(prepare, model):
    files = {
        "shop/__init__.py": b"",
        "shop/llm.py": b"import openllm\nclass Shop(openllm.LLM):\n def later(self):\n  import shop_tools, no_such",
        "shop_tools.py": b"import json\nfrom jsonschema import validate",
    }
    write_files(Path(), files | {"shop/.env": b"KEY=1", "shop/key.pem": b"", "unrelated.py": b""})
    given = prepare(model, llm_class="shop.llm:Shop")
    assert contents(given.source / "code") == files
    assert f"jsonschema=={version('jsonschema')}" in given.requirements


def test_a_family_brings_its_model_its_requirements_and_its_fields(prepare, model, monkeypatch):
    Path("shop.py").write_text(FAMILY.format(["not-installed>=2"]))
    monkeypatch.setenv("OPENLLM_CONFIG", '{"top_k": 3}')
    monkeypatch.setenv("OPENLLM_SHOP_TONE", "warm")
    monkeypatch.setenv("OPENLLM_SHOP_PASSWORD", "s3cret")
    given = prepare(None, llm_class="shop:Shop")
    assert (given.manifest["settings"]["model_id"], given.manifest["config"]) == (model, {"top_k": 3, "tone": "warm"})
    assert "not-installed>=2" in given.requirements


@pytest.mark.parametrize("line", ["a\n--no-index", "--no-index", "a @ https://me:s3cret@localhost/a.whl"])
def test_a_requirement_is_only_a_requirement(prepare, model, line):
    Path("shop.py").write_text(FAMILY.format([line]))
    with pytest.raises(ValidationError, match=r"is not one|has a login") as refusal:
        prepare(model, llm_class="shop:Shop")
    assert "s3cret" not in str(refusal.value)


def test_a_backend_of_another_package_comes_as_a_wheel(prepare, model, monkeypatch):
    files = {
        "shop_backend.py": b"",
        "shop_backend-2.dist-info/METADATA": b"Metadata-Version: 2.1\nName: shop-backend\nVersion: 2\n",
        "shop_backend-2.dist-info/WHEEL": b"Wheel-Version: 1.0\nTag: py2-none-any\nTag: py3-none-any\n",
        "shop_backend-2.dist-info/entry_points.txt": b"[openllm.backends]\nshop = shop_backend:Backend\n",
    }
    record = {"shop_backend-2.dist-info/RECORD": "".join(f"{name},,\n" for name in files).encode()}
    monkeypatch.syspath_prepend(write_files(Path("site").absolute(), files | record))
    given = prepare(model, backend="shop")
    assert "./wheels/shop_backend-2-py2.py3-none-any.whl" in given.requirements
    with zipfile.ZipFile(given.source / "wheels/shop_backend-2-py2.py3-none-any.whl") as wheel:
        assert set(wheel.namelist()) == {*files, *record}


def test_pinned_ids_outlive_their_folders_and_their_store(prepare, model, home, tmp_path):
    Path("shop.py").write_text(
        "import openllm\nclass Shop(openllm.LLM):\n def import_model(self, *given, **kw):\n  return './Made'"
    )
    write_files(Path("Made"), model_files(1))
    write_files(Path("lora"), ADAPTER_FILES)
    manifest = prepare(model, llm_class="shop:Shop", adapter_map=["lora"]).manifest
    for folder in (model, "Made", "lora"):
        shutil.rmtree(folder)
    in_image = (home / "models").rename(tmp_path / "models")

    with pytest.raises(ModelLoadError, match=f"needs {manifest['models'][model]}"):
        pins.pin(manifest["models"], tmp_path / "nowhere")
    pins.pin(manifest["models"], in_image)
    pins.pin(manifest["adapters"], in_image, are_adapters=True)
    with sys.modules["shop"].Shop(model, adapter_map=["lora"]) as llm:
        assert (llm.model_id, llm.adapters) == (model, {"lora": "lora"})
        assert read_files(llm.ensure_pretrained_exists().path) == model_files(1)
    assert not (home / "models").exists()


def test_format_1_is_read_and_a_later_one_is_refused(tmp_path, monkeypatch):
    settings = {"model_id": "org/model", "llm_class": "a:B", "chat_template": "t.jinja", "max_queue": 1, "top_k": 2}
    first = {"format_version": 1, "settings": settings, "config": {}, "models": {"org/model": "a:b"}, "adapters": {}}
    file = tmp_path / "openllm-bento.json"
    file.write_text(json.dumps(first | {"service_name": "llm-generic-service"}))
    for name, value in {"MAX_QUEUE": "9", "MODEL_ID": "other/model", "LLM_CLASS": "c:D", "API_KEY": "k"}.items():
        monkeypatch.setenv(f"OPENLLM_{name}", value)
    served = settings_to_serve(Manifest.read(tmp_path), tmp_path).given
    assert served == settings | {"max_queue": 9, "api_key": ("k",), "chat_template": str(tmp_path / "t.jinja")}

    file.write_text('{"format_version": 2}')
    with pytest.raises(ModelLoadError, match=r"has format 2.*install the Bento's own requirements"):
        Manifest.read(tmp_path)
    file.write_text("[")
    with pytest.raises(ModelLoadError, match="damaged"):
        Manifest.read(tmp_path)


@pytest.mark.parametrize(("variable", "value"), [("OPENLLM_SSL_CERTFILE", "cert.pem"), ("OPENLLM_REPLICAS", "2")])
def test_a_variable_that_bentoml_would_ignore_is_refused(tmp_path, monkeypatch, variable, value):
    manifest = Manifest(service_name="a", settings={"model_id": "org/model"}, config={}, models={}, adapters={})
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValidationError, match=variable):
        settings_to_serve(manifest, tmp_path)


def test_a_family_name_is_stored_as_its_model(prepare, model, monkeypatch):
    family = openllm.AutoConfig.for_model("opt").model_derivate("Shop", default_id=model, model_ids=[model])
    monkeypatch.setitem(openllm.CONFIG_MAPPING._families, "shop", family)
    with pytest.raises(ValidationError, match="registered only in this process"):
        prepare("shop")
    Path("shop.py").write_text("import openllm\nclass Shop(openllm.LLM): ...")
    assert prepare("shop", llm_class="shop:Shop").manifest["settings"]["model_id"] == model


def test_a_gguf_file_of_any_name_is_built_for_pt(prepare, tmp_path):
    blob = write_files(tmp_path, {"sha256-abc123": tiny_llama().encode()}) / "sha256-abc123"
    built = prepare(str(blob))
    blob.write_bytes(b"overwritten")
    assert built.manifest["settings"]["backend"] == "pt"
    assert resolve(built.manifest["models"][str(blob)]).path.read_bytes() == tiny_llama().encode()


@pytest.mark.parametrize(("mmproj", "expected"), [(None, b"found"), ("tower.gguf", b"named")])
def test_a_gguf_file_brings_its_projector(prepare, tmp_path, mmproj, expected):
    files = {"model.gguf": tiny_llama().encode(), "mmproj-F16.gguf": b"found", "tower.gguf": b"named"}
    file = write_files(tmp_path / "files", files) / "model.gguf"
    built = prepare(str(file), mmproj=mmproj)
    shutil.rmtree(file.parent)
    pins.pin(built.manifest["models"], tmp_path)
    assert openllm.LLM(str(file), mmproj=mmproj).ensure_pretrained_exists().projector.read_bytes() == expected


def test_a_model_of_ollamas_is_copied_with_its_system_text(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "ollama"))
    pull_into(folder, system=b"Be brief.")
    built = prepare("ollama:tiny")
    shutil.rmtree(folder)
    pins.pin(built.manifest["models"], tmp_path)
    assert built.tag.startswith("tiny-service:")
    assert openllm.LLM("ollama:tiny").render_chat("Hi") == "[system:Be brief.][user:Hi]"
