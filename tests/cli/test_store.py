"""`import`, `models` and `prune`, each test on a store of its own."""

import json
import os
import shutil

import pytest

from tests.support.models import PYTHIA, checkpoint
from tests.support.program import on_terminal, openllm, plain, until_exit


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "My Model"
    path.mkdir()
    for file in checkpoint(PYTHIA).iterdir():
        (path / file.name).symlink_to(file.resolve())
    return path


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    """A store that holds the folder, and what `import` said of it."""
    home = tmp_path_factory.mktemp("home")
    result = openllm("import", folder, "--model-version", "v2", "-o", "json", BENTOML_HOME=str(home))
    assert result.status == 0, result.err
    return home, json.loads(result.out)


@pytest.fixture
def model(imported, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(imported[0]))
    return imported[1]


def test_an_empty_store(monkeypatch, tmp_path):
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path))
    assert "No model is stored yet" in openllm("models").ok
    assert (openllm("models", "-o", "json").ok, openllm("models", "-o", "porcelain").ok) == ("[]\n", "")
    assert openllm("prune").ok == "There is nothing to delete.\n"


def test_families_are_listed():
    assert "smollm" in openllm("models", "--families", "-o", "porcelain").ok.split("\n")
    assert "Did you mean 'llama'?" in openllm("models", "--families", "lama").error


def test_what_was_imported_is_listed_in_each_form(model, folder):
    assert (model["model_id"], model["tag"][-3:]) == (str(folder), ":v2")
    assert json.loads(openllm("models", "-o", "json").ok) == [model]
    assert openllm("models", folder, "-o", "porcelain").ok == model["tag"] + "\n"
    header, row = openllm("models").ok.splitlines()
    assert header.split() == ["MODEL", "VERSION", "FORMAT", "SIZE", "DERIVED", "PROMPTS"]
    assert row.startswith(f"{folder}  ")
    assert row[header.index("VERSION") :] == "v2       safetensors  168 MB  0 B      -"


def test_download_is_import_and_finds_what_is_there(model, folder):
    assert openllm("import", folder, "--model-version", "v2", "-o", "porcelain").ok == model["tag"] + "\n"


def test_stored_models_are_completed(model):
    words = {"COMP_WORDS": "openllm prune safe", "COMP_CWORD": "2"}
    assert openllm(_OPENLLM_COMPLETE="bash_complete", **words).ok == f"plain,{model['tag']}\n"


def test_a_near_miss_gets_a_suggestion(model):
    for command in ("models", "prune"):
        assert f"Did you mean {model['tag']!r}?" in openllm(command, model["tag"][:-1] + "3").error


def test_a_missing_folder_is_reported_as_a_path(tmp_path):
    assert str(tmp_path / "gone") in openllm("import", tmp_path / "gone").error


def test_prune_deletes_nothing_unasked(model):
    assert "--yes" in openllm("prune", stdin=b"y\n").error
    with on_terminal("prune") as terminal:
        terminal.expect_exact("Delete this model? [y/N]")
        assert model["model_id"] in terminal.before
        terminal.sendline("")
        assert until_exit(terminal)[0] == 1
    assert openllm("prune", "--derived-only").ok == "There is nothing to delete.\n"
    assert openllm("models", "-o", "porcelain").ok == model["tag"] + "\n"


def test_prune_deletes_when_told_and_leaves_the_folder(model, imported, folder, tmp_path):
    asked, told = (str(shutil.copytree(imported[0], tmp_path / name, copy_function=os.link)) for name in "ab")
    with on_terminal("prune", BENTOML_HOME=asked) as terminal:
        terminal.expect_exact("[y/N]")
        terminal.sendline("y")
        status, output = until_exit(terminal)
    assert (status, "Freed" in plain(output)) == (0, True)
    assert openllm("prune", folder, "--yes", "-o", "porcelain", BENTOML_HOME=told).ok == model["tag"] + "\n"
    assert [openllm("models", "-o", "json", BENTOML_HOME=home).ok for home in (asked, told)] == ["[]\n"] * 2
    assert (folder / "model.safetensors").is_file()
