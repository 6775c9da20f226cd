"""No constraint harms its caller, or another request."""

import asyncio
import contextlib
import re
import resource
import subprocess
import sys

import psutil
import pytest

from openllm_core.exceptions import OverloadedError, ValidationError
from tests.support.constraints import (
    AMBIGUOUS,
    Speller,
    chained_references,
    chained_rules,
    grammar,
    regex,
    schema,
    wide_schema,
)
from tests.support.models import SMOLLM, checkpoint
from tests.support.server import eventually

SCRIPT = """
import asyncio, pathlib, sys
from openllm.engine.constraints.grammar import GrammarCompiler
from openllm_core.backend import Constraint
print("imported", flush=True)
compiler = GrammarCompiler.from_json(pathlib.Path(sys.argv[1]).read_text, 49152)
asyncio.run(compiler.compile(Constraint("regex", "a")))
print("compiled", flush=True)
asyncio.run(compiler.compile(Constraint("json_schema", sys.stdin.read())))
"""


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


@pytest.fixture
def alone():
    """A compiler of the test's own, and its fork server."""
    others = set(psutil.Process().children())
    with contextlib.closing(Speller(checkpoint(SMOLLM) / "tokenizer.json", "<|im_end|>")) as speller:
        speller.compile(regex("a"))
        [server] = set(psutil.Process().children()) - others
        yield speller, server
        family = [server, *server.children()] if server.is_running() else []
    assert running(family) == []


def test_long_chains_work(speller):
    assert speller.write(chained_rules(4000)) == "b"
    assert speller.write(chained_rules(4000, "root", "::=")) == "b"
    assert speller.write(chained_references(2000), limit=3).startswith("[")


def test_what_overflows_any_stack_is_refused(speller):
    with pytest.raises(ValidationError, match="nests too deeply"):
        speller.compile(chained_rules(100_000))
    assert speller.write(regex("a")) == "a"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_what_fills_the_memory_is_refused(speller):
    copies = {"anyOf": [{"type": "string", "$ref": "#/$defs/a"}] * 2000, "$defs": {"a": {"const": "a" * 10**6}}}
    with pytest.raises(ValidationError, match="more than 256 MiB"):
        speller.compile(schema(copies))


def test_a_limit_that_is_met_at_a_later_token_fails_only_that_constraint(speller):
    bystander = speller.compile(regex("ab"))
    state = speller.compile(regex("x|y((a{9999}){9999}){9999}"))  # llguidance works out all fixed text at once
    with pytest.raises(ValidationError, match=r"The regex cannot be enforced: it (takes|nests)"):
        state.append(speller.tokenizer.token_to_id("y"))
    bystander.append(speller.tokenizer.token_to_id("ab"))
    assert bystander.is_complete
    assert speller.compile(regex("x|y((a{9999}){9999}){9999}")).process is not state.process


def test_an_ambiguous_grammar_is_refused_once_its_masks_are_slow(speller):
    with pytest.raises(ValidationError, match=r"more than 0\.4 s for a token|too complex"):
        speller.write(AMBIGUOUS)


def test_a_regex_with_many_counted_repeats_works(speller):
    assert re.fullmatch(r"[\w\s]{25,}", speller.write(regex(r"(\w+\s?){1,500}"), limit=25).replace("\ufffd", ""))


def test_a_constraint_that_demands_an_end_token_too_early_is_the_requests_fault(speller):
    with pytest.raises(ValidationError, match="would end the reply"):
        speller.write(grammar('start: "a" <|im_end|> "b"'))


def test_costly_schemas_hold_up_no_usual_one_and_a_hang_up_ends_them(alone):
    speller, server = alone

    async def run():
        costly = [asyncio.create_task(speller.compiler.compile(wide_schema(8000 + each))) for each in range(6)]
        await asyncio.to_thread(eventually, lambda: any(sum(each.cpu_times()[:2]) > 0.3 for each in server.children()))
        usual = await speller.compiler.compile(schema({"type": "object"}))
        assert not any(task.done() for task in costly)
        [slow] = [each for each in server.children() if sum(each.cpu_times()[:2]) > 0.3]
        for task in costly:
            task.cancel()
        await asyncio.wait(costly)
        return usual, slow

    usual, slow = asyncio.run(run())
    spent = []
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: spent.append(sum(slow.cpu_times()[:2])))
    assert max(spent, default=0) < 3, "it ran on until its limit"
    eventually(lambda: len(server.children()) == 2)
    assert len(speller.allowed(usual))


def test_a_constraint_is_compiled_once_for_each_salt_and_few_are_kept(alone):
    speller, server = alone
    first, again, salted = (speller.compile(regex("[ab]c"), salt) for salt in (b"", b"", b"other"))
    assert first.process is again.process is not salted.process
    first.append(speller.tokenizer.token_to_id("a"))
    assert list(speller.allowed(again)) == list(speller.allowed(salted)) != list(speller.allowed(first))
    del first, again, salted
    for number in range(12):
        speller.compile(regex(str(number)))
    eventually(lambda: len(server.children()) == 8)


def test_a_large_process_is_not_kept(speller):
    large = schema({"type": "null", "description": "a" * 2 * 10**7})
    assert speller.compile(large).process is not speller.compile(large).process


def test_running_out_of_files_refuses_only_the_new_request(speller):
    state, limits = speller.compile(regex("[ab]d")), resource.getrlimit(resource.RLIMIT_NOFILE)

    async def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
        try:
            await speller.compiler.compile(regex("[ab]e"))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    with pytest.raises(OverloadedError, match="Too many open files"):
        asyncio.run(run())
    state.append(speller.tokenizer.token_to_id("ad"))
    assert state.is_complete


def test_killed_processes_are_replaced(alone):
    speller, server = alone
    for process in (family := [*server.children(), server]):
        process.kill()
    eventually(lambda: not running(family))
    assert speller.write(regex("a")) == "a"


def test_a_script_needs_no_guard_and_leaves_no_orphan(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", checkpoint(SMOLLM) / "tokenizer.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        assert [script.stdout.readline(), script.stdout.readline()] == ["imported\n", "compiled\n"]
        [server] = psutil.Process(script.pid).children()
        libraries = " ".join(each.path for each in server.memory_maps())
        assert "llguidance" in libraries
        assert not re.search("numpy|torch|pydantic", libraries)
        script.stdin.write(wide_schema().source)
        script.stdin.close()
        family = [server, *eventually(lambda: len(children := server.children()) > 1 and children)]
        script.kill()
    eventually(lambda: not running(family))
