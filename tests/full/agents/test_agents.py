"""Codex, Claude Code and opencode, as npm has them, edit a file through our server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from openllm.text.templates.chat_format import common_length
from tests.full.agents.programs import LAST_WORDS, Claude, Codex, CodexAsGpt, Opencode

SILENT_SECONDS = 640
"""With only comments in its stream, Codex hangs up after 300 and Claude Code after 600."""

each_agent = pytest.mark.parametrize("kind", [Codex, CodexAsGpt, Claude, Opencode])


def steps_of(turns):
    """Each step of a task, and how many tokens it shares with an earlier turn."""
    for place, turn in enumerate(turns):
        if turn.is_step:
            earlier = [other.prompt + other.reply for other in turns[:place]]
            yield turn, max((common_length(tokens, turn.prompt) for tokens in earlier), default=0)


@each_agent
def test_two_tasks_are_done_from_the_cache(stage, connected, kind):
    program = connected(kind)
    for task, old, new in [("Make the colour green.", "red", "green"), ("Blue would be better.", "green", "blue")]:
        script = program.steps(old, new)
        stage.direct({task: script})
        assert LAST_WORDS in program.run(task, 200)
        assert program.notes.read_text() == f"colour = {new}\n"
    assert stage.failures() == []

    steps = list(steps_of(stage.turns()))
    print(f"\n{kind.__name__}, as cached/shared/read:", *(f"{t.num_cached}/{n}/{len(t.prompt)}" for t, n in steps))
    assert len(steps) == 2 * len(script)
    for number, (turn, num_shared) in enumerate(steps[1:], 1):
        # A prompt that changed near its start would share little, and so find all of that in the cache.
        if number == len(script):
            assert num_shared >= 0.75 * len(turn.prompt)
        else:
            assert num_shared >= 0.99 * len(steps[number - 1][0].prompt)
        assert turn.num_cached >= 0.95 * num_shared


@each_agent
def test_pictures_namespaces_and_searches_for_tools(stage, connected, model, kind):
    program, task = connected(kind), "Have a look around."
    steps, proof = program.detour()
    stage.direct({task: [*steps, LAST_WORDS]})
    assert LAST_WORDS in program.run(task, 200)
    assert stage.failures() == []
    *_, (last, _) = steps_of(stage.turns())
    assert proof in transformers.AutoTokenizer.from_pretrained(model).decode(last.prompt).partition(task)[2]


@pytest.mark.timeout(SILENT_SECONDS + 600)
def test_they_wait_for_a_prompt_that_takes_longer_than_their_idle_timers(stage, connected):
    programs = {f"Make it green, {kind.__name__}.": connected(kind) for kind in (Codex, Claude, Opencode)}
    stage.direct({task: program.steps("red", "green") for task, program in programs.items()}, SILENT_SECONDS)
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda task: programs[task].run(task, SILENT_SECONDS + 200), programs))
    assert stage.failures() == []
    for program, output in zip(programs.values(), outputs, strict=True):
        assert LAST_WORDS in output
        assert program.notes.read_text() == "colour = green\n"
