"""Where recurrent state is kept, judged by what a toy model has to compute."""

import pytest

from openllm.runners.step import BLOCK_SIZE
from tests.engine.test_scheduling import finishing_order, text
from tests.support.backends import outputs_of
from tests.support.toy_engine import VOCAB_SIZE, ToyRunner, run_to_end, sample_without_engine, toy_engine, toy_job


@pytest.fixture(params=[(None,), (None, 20)], ids=["pages", "windows"])
def runner(request):
    return ToyRunner(windows=request.param, state_blocks=3)


def num_cached(engine, prompt, **fields):
    job = toy_job(prompt, **fields)
    (events,) = run_to_end(engine, job)
    assert outputs_of(events) == [sample_without_engine(job.request, 0)]
    return events[0].num_cached_tokens


@pytest.mark.parametrize("num_rewritten", [None, 0, 5, 16])
def test_a_turn_computes_what_differs_from_the_last_and_under_two_blocks_more(runner, num_rewritten):
    """A template may keep the reply as it was written, or write it and the end of its prompt anew."""
    engine, history = toy_engine(runner), text(40, "system")
    for turn in range(10):
        num_shared = len(history) if turn else 0
        history += text(23 + turn, turn)
        (events,) = run_to_end(engine, toy_job(history, max_new_tokens=41))
        assert num_shared - 2 * BLOCK_SIZE < events[0].num_cached_tokens
        history = history + outputs_of(events)[0] if num_rewritten is None else history[: len(history) - num_rewritten]


@pytest.mark.parametrize("length", range(40, 40 + BLOCK_SIZE))
def test_a_call_that_comes_back_changed_keeps_the_thoughts_before_it(runner, length):
    prompt = text(length)
    reply = sample_without_engine(toy_job(prompt, max_new_tokens=200).request, 0)
    place = max(map(reply.index, set(reply[:150])))
    engine = toy_engine(runner)
    run_to_end(engine, toy_job(prompt, max_new_tokens=200, marked_token=reply[place]))
    assert num_cached(engine, prompt + reply[: place + 1] + text(60, "anew")) > length + place - BLOCK_SIZE


def test_a_new_conversation_goes_on_from_the_mark(runner):
    engine = toy_engine(runner)
    num_cached(engine, text(100) + text(200, 1), marks=[100])
    assert num_cached(engine, text(100) + text(200, 2), marks=[100]) == 96


def test_a_long_conversation_does_not_push_out_the_snapshot_of_its_system_text():
    engine, history = toy_engine(ToyRunner(state_blocks=20), max_cached=150), text(100)
    for turn in range(20):
        history = history + text(40, turn + 1)
        num_cached(engine, history, marks=[100])
    assert num_cached(engine, text(100) + text(50, "other"), marks=[100]) == 96


def test_a_fork_that_was_seen_is_kept(runner):
    engine = toy_engine(runner)
    assert [num_cached(engine, text(100) + text(200, seed)) for seed in (1, 2, 3)] == [0, 0, 96]


def test_requests_that_arrive_together_compute_their_prefix_once(runner):
    jobs = [toy_job(text(1600) + text(50 + seed, seed + 1), max_new_tokens=1) for seed in range(8)]
    run_to_end(toy_engine(runner), *jobs)
    assert runner.num_computed == 1600 + sum(50 + seed for seed in range(8))


def test_choices_compute_their_prompt_once(runner):
    run_to_end(toy_engine(runner), toy_job(text(325), n=6, max_new_tokens=1))
    assert runner.num_computed == 320 + 6 * 5


def test_a_beam_that_forks_does_not_start_again(runner):
    run_to_end(toy_engine(runner), toy_job(text(200), num_beams=4, max_new_tokens=300))
    assert runner.num_computed < 200 + 300 * 4 * BLOCK_SIZE


def test_a_short_prompt_that_waits_for_a_shared_start_does_not_wait_for_long_ones(runner):
    prompts = {"first": text(9000, 1), "second": text(64) + text(9000, 2), "short": text(64) + text(20, 3)}
    jobs = {name: toy_job(prompt, max_new_tokens=1) for name, prompt in prompts.items()}
    assert finishing_order(toy_engine(runner, num_blocks=5000), **jobs)[0] == "short"


def test_guesses_are_made_and_stay_within_their_block():
    runner = ToyRunner(pull=20, state_blocks=1)
    engine = toy_engine(runner, prompt_lookup=True)
    run_to_end(engine, toy_job(list(range(VOCAB_SIZE)) * 3, max_new_tokens=160))
    assert len(runner.steps) < 30
    guessing = [chunk for (chunk,) in runner.steps if chunk.num_logits > 1]
    assert all(chunk.start % BLOCK_SIZE + len(chunk.token_ids) <= BLOCK_SIZE for chunk in guessing)


def test_a_step_that_fails_leaves_no_state_behind(runner):
    engine, run = toy_engine(runner), runner.run
    engine._pacer.prefill_budget = lambda decode_work: 48

    def fail_after_moving_the_state(chunks):
        run(chunks)
        raise RuntimeError("halfway")

    engine.add(toy_job(text(200)))
    engine.step()
    runner.run = fail_after_moving_the_state
    assert engine.step()[0].error
    runner.run = run
    assert num_cached(engine, text(200)) == 0
