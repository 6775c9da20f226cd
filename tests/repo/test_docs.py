"""What the docs point to exists: pages, headings, source files and error messages."""

import ast
import re
import tomllib

import pytest

from tests.support.checkout import FOLDERS, ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("openllm-*/README.md"), *DOCS.rglob("*.md")])
SOURCES = [ROOT / folder / "src" for folder in FOLDERS.values()]
PATH_ROOTS = [ROOT, *SOURCES, ROOT / "openllm-python/src/openllm"]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_somewhere(page):
    broken = [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))]
    assert broken == []


@each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`(?:python )?(\w[\w./-]*(?:\.py|\.js|/))[` ]", prose(page))
    assert [path for path in paths if not any((root / path).exists() for root in PATH_ROOTS)] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links(index)} == {index}


def test_the_slow_suites_are_listed_and_each_environment_has_its_suite():
    suites = {folder.name for folder in ROOT.glob("tests/full/[!_]*/") if any(folder.glob("test_*.py"))}
    section = prose(DOCS / "internals/development.md").partition("## The slow suites")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == suites
    environments = tomllib.loads((ROOT / "hatch.toml").read_text(encoding="utf-8"))["envs"]
    assert environments.keys() - suites == {"default", "build", "suite"}


def test_troubleshooting_quotes_real_messages():
    def spell(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        return re.sub(r"%[sd]", "…", node.value) if isinstance(node.value, str) else ""

    trees = (ast.parse(file.read_bytes()) for source in SOURCES for file in source.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.Constant))
    texts = "\n".join(map(spell, nodes))
    quoted = re.findall(r"^\| `(.*?)` \|", prose(DOCS / "guides/troubleshooting.md"), re.MULTILINE)
    assert quoted
    assert [message for message in quoted if message not in texts] == []
