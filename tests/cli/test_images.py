"""Paths of images as people give them. tests/full/seeing has the commands on a real model."""

import shlex

import pytest

from openllm import LLM
from openllm.cli import chat
from openllm.cli.images import image_at, split_at_images
from openllm.cli.session import ChatSession
from openllm_core.exceptions import OpenLLMException
from tests.support.pictures import shade
from tests.support.towers import seeing_folder

FORMS = {
    "plain": str,
    "single quotes": lambda path: shlex.quote(str(path)),
    "double quotes": lambda path: f'"{path}"',
    "backslashes": lambda path: str(path).replace(" ", "\\ ").replace("'", "\\'"),
    "url": lambda path: path.as_uri(),
    "home": lambda path: f"~/{path.name}",
}


@pytest.mark.parametrize("name", ["a.png", "Screenshot at 9.41.07\u202fAM.PNG", "Zoë's cat.jpg.jpeg"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_path_is_found_alone_and_within_a_message(tmp_path, monkeypatch, name, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / name).touch()
    assert image_at(form(path)) == path
    assert split_at_images(f"{form(path)} ") == [path]
    assert split_at_images(f"What's in {form(path)} or {form(path)}?") == ["What's in", path, "or", path, "?"]


def test_what_names_no_file_stays_as_it_is(tmp_path):
    (tmp_path / "folder.png").mkdir()
    line = f" Save ~nobody-at-all/logo.png as {tmp_path}/folder.png, or {'x' * 500}.gif\0.png "
    assert split_at_images(line) == [line]
    for text, cause in {"missing.png": "no image file", "https://example.com/a.png": "Download it"}.items():
        with pytest.raises(OpenLLMException, match=cause):
            image_at(text)


def test_a_chat_says_when_an_image_goes_with_a_refused_message(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(chat.terminal, "show_note", notes.append)
    (path := tmp_path / "grey.png").write_bytes(shade(1))
    with LLM(seeing_folder("idefics3"), threads=1) as llm:
        session = ChatSession(llm, None)
        chat._respond(session, f"/image {path}")
        with pytest.raises(OpenLLMException, match="context length"):
            chat._respond(session, "a" * 3000)
    assert "add them again" in notes[-1]
