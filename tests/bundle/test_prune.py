"""`prune`, `models` and completion, beside Bentos."""

from pathlib import Path

import pytest

from openllm import store
from openllm.store import bentos, hub_cache
from openllm_core import ValidationError
from tests.support.program import on_terminal, openllm, until_exit
from tests.support.store import model_files, write_files


@pytest.fixture
def tags(home):
    """Four models. Our Bento needs the first two, and a user's own Bento the second and the third."""
    tags = [store.import_model(write_files(Path(f"m{seed}"), model_files(seed))).tag for seed in range(4)]
    for name, needed in {"ours": tags[:2], "theirs": tags[1:3]}.items():
        record = "models:\n" + "".join(f"- tag: {tag}\n" for tag in needed)
        write_files(home / "bentos" / name / "v1", {"bento.yaml": record.encode()})
    write_files(home / "bentos/ours/v1", {"src/openllm-bento.json": b"{}"})
    return tags


def stored(model_id=None):
    return {model.tag for model in store.list_models(model_id)}


def test_pruning_all_keeps_what_bentos_need_and_says_so(tags):
    result = openllm("prune", "--yes", "-o", "porcelain")
    assert (result.status, result.out, stored()) == (0, f"{tags[3]}\n", set(tags[:3]))
    assert f"Keeping {tags[1]}, which is needed by the Bento ours:v1 and the Bento theirs:v1." in result.err


def test_pruning_a_needed_model_is_refused(tags):
    with pytest.raises(ValidationError, match=f"The Bento theirs:v1 needs {tags[2]}.*bentoml delete theirs:v1"):
        store.prune("./m2")
    with pytest.raises(ValidationError, match="did not build theirs:v1"):
        store.prune("theirs:v1")
    assert stored() == set(tags)


def test_a_bento_goes_with_the_models_that_only_it_needs(tags):
    assert stored("ours:v1") == set(tags[:2])
    store.prune("ours:v1")
    assert ([bento.tag for bento in bentos.find_all()], stored()) == (["theirs:v1"], set(tags[1:]))


def test_a_bento_is_completed_where_it_is_taken(tags):
    words = {"COMP_WORDS": "openllm prune ou", "COMP_CWORD": "2"}
    assert openllm(_OPENLLM_COMPLETE="bash_complete", **words).ok == "plain,ours:v1\n"
    with pytest.raises(ValidationError, match=r"is a Bento.*bentoml serve"):
        store.resolve("ours:v1")


def test_prune_asks_before_it_deletes_an_unfinished_download():
    partial = write_files(hub_cache.own_dir("org/cut"), {"abc.incomplete": b"half"}) / "abc.incomplete"
    assert "--yes" in openllm("prune", "org/cut").error
    with on_terminal("prune") as terminal:
        terminal.expect_exact("Delete unfinished downloads and cached files? [y/N]")
        assert partial.exists()
        terminal.sendline("y")
        assert until_exit(terminal)[0] == 0
    assert not partial.exists()
