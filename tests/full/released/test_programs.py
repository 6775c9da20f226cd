"""A program that follows the last release's docs runs after the changelog's steps. So does the code in today's guides.

A page's Python runs as one script, on the models that it names. Only the server's port is changed.
"""

import os
import pkgutil
import re
import sys

import pytest

from tests.llm import test_examples
from tests.support.checkout import RELEASE, ROOT, check_out, run
from tests.support.frameworks import NOTES_QUESTION, no_tracing, write_notes  # noqa: F401
from tests.support.grpc_server import GrpcServerProcess
from tests.support.models import SMOLLM
from tests.support.server import ServerProcess

README_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORT_AND_GREEDY = {"OPENLLM_CONFIG": '{"temperature": 0, "max_new_tokens": 48}'}
PROTO_FOLDER = "openllm-client/src/openllm_client/proto"
ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):3000")

CHANGES = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").partition("\n## From releases before")
RENAMED = dict(re.findall(r"^\|[^`|]*`(.+?)` \| `(.+?)` \|$", CHANGES[0], re.MULTILINE))
GONE_EARLIER = re.findall(r"^\| `(.+?)`", CHANGES[2], re.MULTILINE)

PRELUDES = {
    "docs/structured-output.md": f"""
from typing import Literal
import openllm, pydantic
llm = openllm.LLM({SMOLLM!r})
class Weather(pydantic.BaseModel, extra="forbid"):
    city: str
""",
    "docs/vllm.md": "import openllm",
}
"""What a page takes as given."""
USES = {
    "docs/library.md": f"assert 'Paris' in Quiz({SMOLLM!r})('What is the capital of France?')",
    "docs/store.md": f"assert HalfPrecision({SMOLLM!r}).ensure_pretrained_exists().tag.startswith('custom-')",
}
"""For the classes that a page only defines."""


def pages_with_python(*arguments):
    found = run("git", "grep", "--files-with-matches", "^```python", *arguments, cwd=ROOT).stdout
    return [name.removeprefix(f"{RELEASE}:") for name in found.splitlines()]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its docs and examples, after the changelog's steps."""
    folder = check_out(RELEASE, tmp_path_factory.mktemp("release"))
    assert RENAMED
    for file in [*folder.rglob("*.md"), *folder.glob("examples/*.py")]:
        text = file.read_text(encoding="utf-8")
        for old, new in RENAMED.items():
            text = re.sub(rf"\b{re.escape(old)}(?!\w)", new, text)
        file.write_text(text, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def http_server():
    with ServerProcess(README_MODEL, env=SHORT_AND_GREEDY) as server:
        yield server


@pytest.fixture
def seeing_server():
    with ServerProcess("HuggingFaceTB/SmolVLM-256M-Instruct", env=SHORT_AND_GREEDY) as server:
        yield server


@pytest.fixture
def run_page(request, tmp_path):
    def run_page(page, *, before="", after="", server=None):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        # One block uses nothing of ours but the routes, and the suite `integrations` has its package.
        script = "\n".join([before, *(block for block in blocks if "langchain_openai" not in block), after])
        if ADDRESS.search(script):
            server = server or request.getfixturevalue("http_server")
            script = ADDRESS.sub(server.address.removeprefix("http://"), script)
        (tmp_path / "page.py").write_text(script, encoding="utf-8")
        settings = {} if "AutoConfig" in script else SHORT_AND_GREEDY  # That page asserts a family's own defaults.
        printed = run(sys.executable, "page.py", cwd=tmp_path, env=os.environ | settings).stdout
        assert printed.strip() or "print(" not in script

    return run_page


@pytest.mark.parametrize(
    "page",
    [page for page in pages_with_python(RELEASE, "--", "*.md") if page not in ("docs/adapters.md", "docs/grpc.md")],
)
def test_a_released_page(release, run_page, page):
    run_page(release / page, before=PRELUDES.get(page, ""), after=USES.get(page, ""))


def test_the_released_page_on_grpc_with_the_released_stubs(release, run_page, tmp_path):
    outputs = ["--python_out=.", "--grpc_python_out=."]
    run(
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{release / PROTO_FOLDER}",
        *outputs,
        "openllm.proto",
        cwd=tmp_path,
    )
    with GrpcServerProcess(SMOLLM) as server:
        run_page(release / "docs/grpc.md", server=server)


def test_the_released_example_of_training_and_the_page_that_serves_its_adapter(release, run_page, tmp_path):
    printed = run(sys.executable, release / "examples/fine_tune.py", cwd=tmp_path).stdout
    assert printed.splitlines()[-1] == 'lighthouse: "The lighthouse\'s cat is called Barnacle."'
    run_page(release / "docs/adapters.md")


def test_the_released_example_of_retrieval(release, tmp_path):
    printed = run(sys.executable, release / "examples/rag.py", write_notes(tmp_path), NOTES_QUESTION).stdout
    assert "pier 9" in printed.lower()


@pytest.mark.parametrize("name", ["chat", "structured_output", "a_runner_inside_a_users_own_service"])
def test_another_released_example(release, monkeypatch, name):
    monkeypatch.setattr(test_examples, "EXAMPLES", release / "examples")
    getattr(test_examples, f"test_{name}")()


def test_the_import_paths_in_the_released_prose(release):
    text = "\n".join(page.read_text(encoding="utf-8") for page in [release / "README.md", *release.glob("docs/*.md")])
    names = set(re.findall(r"`(openllm(?:_core|_client)?(?:\.\w+)+)[`(]", text))
    no_imports = {"openllm.proto", "openllm.json", "openllm.families", "openllm.v1.OpenLLM", *GONE_EARLIER}
    assert "openllm.testing.run_server" in names
    for name in sorted(names - no_imports):
        pkgutil.resolve_name(name)


def test_the_released_keywords_flags_and_variables(release):
    def names(page):
        return set(re.findall(r"(?:^\| |`, |` \| )`([\w-]+)", page.read_text(encoding="utf-8"), re.MULTILINE))

    released = names(release / "docs/reference.md")
    assert {"dtype", "--dtype", "OPENLLM_DTYPE"} <= released
    assert released <= names(ROOT / "docs/reference/settings.md")


@pytest.mark.parametrize("page", pages_with_python("--", "README.md", "docs/guides"))
def test_a_guide_of_today(run_page, page, request):
    run_page(ROOT / page, server=request.getfixturevalue("seeing_server") if page.endswith("/images.md") else None)
