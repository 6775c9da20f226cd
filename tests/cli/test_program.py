"""Help, errors and completion."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from openllm.cli.flags import GROUP_TITLES, given
from openllm.cli.program import program
from openllm.cli.start import start
from openllm_core.settings import fields_of
from tests.support.program import COMMAND, on_terminal, openllm, until_exit
from tools import reference

SLOW_TO_IMPORT = {
    *("torch", "transformers", "numba", "numpy", "tokenizers", "jinja2", "huggingface_hub"),
    *("bentoml", "starlette", "pydantic", "httpx", "rich", "prompt_toolkit"),
}


@pytest.mark.parametrize("arguments", [[], ["--help"], ["start", "-h"]], ids=str)
def test_help_loads_nothing_heavy(arguments):
    status, out, err = openllm(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert (status, out[:14]) == (0, "Usage: openllm")
    assert "click" in imported
    assert not imported & SLOW_TO_IMPORT


def test_help_lists_every_command():
    listed = re.findall(r"^  (\w[\w-]*)  ", openllm("--help").ok, re.MULTILINE)
    assert sorted(listed) == sorted(program.commands)
    assert {"start", "run", "query", "embed", "import", "models", "prune"} <= set(listed)


def test_every_field_is_a_flag_in_its_group():
    sections = dict(re.findall(r"^(\w+):\n(.*?)(?:\n\n|\Z)", openllm("start", "--help").ok, re.MULTILINE | re.DOTALL))
    for settings, title in GROUP_TITLES.items():
        for field in fields_of(settings).values():
            assert f"  {', '.join(field.flags)} " in sections[title]


def test_flags_become_typed_settings_and_only_those_given():
    arguments = (
        "--quantise int8 --serialization legacy --no-cors --no-prompt-lookup --max-tokens 5 --temperature 0 "
        "--kv-cache-size 2GiB --workers-per-resource 1e-1 --device 0 --device 1 --api-key a --api-key b "
        r"--adapter-id org/lora:poet --adapter-id C:\adapters\a --stop a,b --stop [INST] "
        '--stop-token-ids 1,2 --stop-token-ids 3 --bad-words-ids 4,5 --bad-words-ids 6 --logit-bias {"7":-1}'
    )
    assert given(start.make_context("start", arguments.split()).params) == {
        "quantize": "int8",
        "serialisation": "legacy",
        "cors": False,
        "prompt_lookup": False,
        "max_new_tokens": 5,
        "temperature": 0.0,
        "kv_cache_size": 2**31,
        "workers_per_resource": 0.1,
        "device": ("0", "1"),
        "api_key": ("a", "b"),
        "adapter_map": {"org/lora": "poet", r"C:\adapters\a": "a"},
        "stop": ("a,b", "[INST]"),
        "stop_token_ids": (1, 2, 3),
        "bad_words_ids": ((4, 5), (6,)),
        "logit_bias": {7: -1.0},
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("strat", "Did you mean 'start'?"),
        ("serve a/b", "Did you mean `openllm start a/b`?"),
        ("serve --keep-alive soon", "--keep-alive must be seconds, or a duration such as 30s"),
        ("frobnicate", "The commands are run, start,"),
        ("start --temprature 0", "--temperature"),
        ("start --runner fuse", "Did you mean 'fused'?"),
        ("start --temperature warm", "--temperature must be a number, at least 0 and at most 2, not 'warm'."),
        ("start --workers-per-resource nan", "--workers-per-resource must be a positive number"),
        ("run --chat-template gone.jinja", "'gone.jinja' does not exist"),
        ("start --port", "'--port' requires an argument"),
        ("start a/b --model-id c/d", "Two models are named"),
        ("query hi --sampling-params temprature=0", "Did you mean 'temperature'?"),
        ("query hi --sampling-params temperature", "name=value"),
        ("query", "There is no prompt"),
        ("embed", "There is no text"),
        ("run", "There is no prompt"),
        ("models --output yaml", "'pretty', 'json', 'porcelain'"),
        ("completion", "bash, zsh, fish"),
    ],
)
def test_a_misuse_is_one_line_with_its_cure(arguments, message):
    result = openllm(*arguments.split())
    assert message in result.error
    assert result.status == 2


def test_a_bad_variable_is_named():
    assert openllm("start", OPENLLM_CORS="maybe").error == "OPENLLM_CORS must be true or false, not 'maybe'."


@pytest.mark.parametrize(("flags", "variable"), [(["--debug"], "0"), ([], "1")])
def test_debugging_shows_the_traceback(flags, variable):
    status, _, err = openllm("start", *flags, OPENLLM_CORS="maybe", OPENLLM_DEBUG=variable)
    assert status == 1
    assert err.startswith("Traceback")
    assert err.splitlines()[-1].startswith("Error: OPENLLM_CORS")


@pytest.mark.parametrize(("no_color", "start_of_line"), [("", "\x1b[31mError:"), ("1", "Error:")])
def test_a_terminal_gets_colour_unless_it_declines(no_color, start_of_line):
    with on_terminal("strat", NO_COLOR=no_color) as terminal:
        assert until_exit(terminal)[1].startswith(start_of_line)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "start", "--help"], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", "start"),
        ("run --max-new", "--max-new-tokens"),
        ("start --runner fu", "fused"),
        ("start smo", "smollm"),
        ("start --draft-model HuggingFaceTB/SmolLM2-135M-I", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("query --sampling-params tem", "temperature="),
    ],
)
def test_bash_completes_with_the_installed_script(typed, offered):
    script = """
        eval "$(openllm completion bash)"
        COMP_WORDS=(openllm "$@") COMP_CWORD=$#
        _openllm_completion openllm
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script, "bash", *typed.split()], capture_output=True, env=environment)
    assert (done.stdout.decode().split()[:1], done.stderr) == ([offered], b"")


def test_the_reference_is_current():
    assert reference.REFERENCE.read_text(encoding="utf-8") == reference.render(), "Run `python tools/reference.py`."
