"""One Bento's whole way: built from a wheel install, exported, imported elsewhere, and installed anew."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.full.bento.serving import closed_url
from tests.support.bentos import requirements_of
from tests.support.checkout import FOLDERS, ROOT, run, scripts_of
from tests.support.models import MINILM, SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.store import write_files
from tests.support.tiny import tiny_adapter

OWN_FILES = {
    "shop.py": b"""
import openllm

class Shop(openllm.LLM):
    def sanitize_parameters(self, prompt, **kwargs):
        import shop_words

        return prompt.replace("STORY", shop_words.STORY), kwargs, {}
""",
    "shop_words.py": b'STORY = "Once upon a time"',
    "chat.jinja": b"{{ messages[-1].content }} upon a time",
    # There is no engine here. This answers BentoML's health check, and keeps the build's arguments and context.
    "bin/docker": b"""#!/bin/sh
if [ "$1" = version ]; then echo '"28.0.0"'; else cp -R . "$KEEP" && echo "$@" > "$KEEP.arguments"; fi
""",
}
FLAGS = [
    *("--adapter-id", "./my adapter:pirate", "--embedding-model", MINILM, "--chat-template", "chat.jinja"),
    *("--llm-class", "shop:Shop", "--served-model-name", "teller", "--max-model-len", 2048, "--server-timeout", 777),
    *("--kv-cache-dtype", "float32", "--max-new-tokens", 12, "--temperature", 0, "--bento-version", "v1"),
]


def adapted_story(adapter):
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(SMOLLM), dtype=torch.float32)
    inputs = tokenizer(STORY_PROMPT, return_tensors="pt")
    tokens = peft.PeftModel.from_pretrained(base, adapter).generate(**inputs, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def install_from_wheels(folder):
    """Ours alone are installed there. Other packages are borrowed, which leaves the editable installs out."""
    wheels = folder / "wheels"
    for name in FOLDERS.values():
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", "-o", wheels, ROOT / name)
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [scripts_of(folder) / "python", "-m", "pip"]
    run(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", *wheels.iterdir())
    shutil.rmtree(wheels)
    return scripts_of(folder)


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """The exported file and the image's context. All else that the build had is deleted."""
    out, work = tmp_path_factory.mktemp("shipped"), write_files(tmp_path_factory.mktemp("builder"), OWN_FILES)
    (work / "bin/docker").chmod(0o755)
    story = adapted_story(tiny_adapter(work / "my adapter", checkpoint(SMOLLM)))
    assert story != STORY_GREEDY
    scripts = install_from_wheels(work / "venv")
    variables = {"BENTOML_HOME": str(work / "home"), "KEEP": str(out / "image"), "CUDA_VISIBLE_DEVICES": ""}
    there = {"cwd": work, "env": os.environ | variables | {"PATH": f"{work / 'bin'}{os.pathsep}{os.defpath}"}}
    assert run(scripts / "python", "-c", "import openllm; print(openllm.__file__)", **there).stdout.startswith(
        str(work)
    )

    printed = run(scripts / "openllm", "build", SMOLLM, *FLAGS, "--containerize", "-o", "porcelain", **there).stdout
    run(scripts / "python", "-m", "bentoml", "export", printed.strip(), out / "bento.tar", **there)
    shutil.rmtree(work)
    yield SimpleNamespace(tag=printed.strip(), file=out / "bento.tar", image=out / "image", adapted_story=story)
    shutil.rmtree(out)


@pytest.fixture(scope="session")
def elsewhere(shipped, tmp_path_factory):
    """Another machine: an empty home, no hub, and an environment that has only the Bento's requirements."""
    root = tmp_path_factory.mktemp("elsewhere")
    venv.create(root / "venv", symlinks=True, with_pip=True)
    scripts = scripts_of(root / "venv")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_HUB_CACHE", "PYTHON"))}
    variables |= {"BENTOML_HOME": str(root / "home"), "HF_HOME": str(root / "hf"), "HF_ENDPOINT": closed_url()}
    variables["PATH"] = f"{scripts}{os.pathsep}{os.defpath}"
    run(sys.executable, "-m", "bentoml", "import", shipped.file, env=variables)
    bento = root.joinpath("home/bentos", *shipped.tag.split(":"))

    pip, lines = [scripts / "python", "-m", "pip", "install", "--no-compile"], requirements_of(bento)
    (root / "requirements.txt").write_text("\n".join(line for line in lines if not is_needless_link(line, lines)))
    run(*pip, "--requirement", root / "requirements.txt", cwd=bento / "src")
    yield SimpleNamespace(root=root, scripts=scripts, variables=variables, bento=bento)
    shutil.rmtree(root)


def is_needless_link(line, lines):
    """Behind a mirror, pip's own configuration offers torch's CPU build, and PyTorch's site is out of reach."""
    if not line.startswith(("--find-links", "-f")):
        return False
    torch = next(each for each in lines if "+cpu" in each)
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "--ignore-installed", torch]
    return subprocess.run(pip, capture_output=True).returncode == 0
