"""Headless Chromium, and the real servers that it talks to."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.full.page.driver import KEY, ChatPage
from tests.support.models import SMOLLM, checkpoint
from tests.support.puppet import save_puppet
from tests.support.server import ServerProcess
from tests.support.tiny import tiny_adapter

PATIENCE_MS = 90_000
# The browser must call nothing but the servers of these tests.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "These tests need Chromium on PATH. On Debian: apt-get install chromium"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@pytest.fixture(scope="package")
def smol(tmp_path_factory):
    """SmolLM, greedy by default, with an adapter."""
    folder = tiny_adapter(tmp_path_factory.mktemp("pirate"), checkpoint(SMOLLM), target_modules=["q_proj", "v_proj"])
    with ServerProcess(SMOLLM, adapter_map=[f"{folder}:pirate"], temperature=0) as process:
        yield process


@pytest.fixture(scope="package")
def puppet_folder(tmp_path_factory):
    return str(save_puppet(tmp_path_factory.mktemp("puppet")))


@pytest.fixture(scope="package")
def puppet(puppet_folder):
    """A model that thinks or fails on cue, behind a key. Its name looks like markup."""
    with ServerProcess(
        puppet_folder, api_key=["first", KEY], served_model_name=["<i>puppet"], max_new_tokens=8
    ) as process:
        yield process


@contextlib.contextmanager
def visits(browser):
    """Open addresses, each in a new profile. A script error, a policy violation or a call elsewhere is a failure."""
    pages = []
    with contextlib.ExitStack() as contexts:

        def visit(address, *, before="", **options):
            context = contexts.enter_context(browser.new_context(**options))
            context.set_default_timeout(PATIENCE_MS)
            context.grant_permissions(["clipboard-read", "clipboard-write"])
            context.add_init_script(before)
            pages.append(ChatPage(context.new_page(), address))
            return pages[-1]

        yield visit
    assert [fault for page in pages for fault in page.faults] == []


@pytest.fixture
def visit(browser):
    with visits(browser) as visit:
        yield visit


@pytest.fixture(scope="module")
def shared_chat(browser, smol):
    with visits(browser) as visit:
        yield visit(smol.address).connected()


@pytest.fixture
def chat(visit, smol):
    return visit(smol.address).connected()
