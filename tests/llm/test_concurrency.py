import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from openllm import LLM, ContextLengthError, GenerationError, OverloadedError
from tests.support.library import is_idle, run_python, wait_until
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

ENDLESS = {"ignore_eos": True, "max_new_tokens": 8000, "n": 8, "temperature": 1}
"""On SmolLM, far longer than a test waits."""


def test_any_thread_and_any_loop(tiny_folder):
    llm = LLM(tiny_folder, temperature=0, max_new_tokens=4)

    async def blocking_within_a_loop():
        return llm("Hi")

    async def streamed():
        return "".join([delta.outputs[0].text async for delta in llm.agenerate_iterator("Hi")])

    ways = [lambda: llm("Hi"), lambda: asyncio.run(llm.apredict("Hi"))]
    ways += [lambda: asyncio.run(blocking_within_a_loop()), lambda: asyncio.run(streamed())]
    with llm, ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda way: way(), ways * 4)) == {llm("Hi")}


def test_a_batch_far_larger_than_the_queue(tiny):
    prompts = [f"Number {number}" for number in range(40)]
    outputs = tiny.generate_batch(prompts, max_new_tokens=3, n=2, request_id="batch")
    assert [output.prompt for output in outputs] == prompts
    assert [output.outputs[1].text for output in outputs] == [tiny(prompt, max_new_tokens=3) for prompt in prompts]
    assert outputs[39].request_id == "batch-39"
    assert tiny.generate_batch([]) == []


def test_a_bad_prompt_fails_its_batch_before_any_work(smollm):
    with pytest.raises(ContextLengthError):
        smollm.generate_batch([*["Hi"] * 100, "word " * 9000], **ENDLESS)
    assert is_idle(smollm)


def test_a_full_queue_refuses_a_request_but_only_delays_a_batch():
    async def scenario(llm):
        hog = await llm.open_generation("Hi", **ENDLESS)
        with pytest.raises(OverloadedError):
            await llm.open_generation("Hi")
        batch = asyncio.create_task(llm.agenerate_batch([STORY_PROMPT], max_new_tokens=12))
        for _ in range(40):
            await anext(hog)
        assert not batch.done()
        await hog.aclose()
        return await batch

    with LLM(checkpoint(SMOLLM), temperature=0, max_num_seqs=8, max_queue=0) as llm:
        assert asyncio.run(scenario(llm))[0].outputs[0].text == STORY_GREEDY


def test_dropping_an_iterator_aborts(smollm):
    for _ in smollm.chat_iterator("Hi", **ENDLESS):
        assert not is_idle(smollm)
        break
    wait_until(lambda: is_idle(smollm))


@pytest.mark.parametrize("method", ["agenerate", "achat_iterator", "agenerate_batch"])
def test_cancelling_aborts(smollm, method):
    async def work():
        if method == "achat_iterator":
            return [delta async for delta in smollm.achat_iterator("Hi", **ENDLESS)]
        return await getattr(smollm, method)(["Hi"] * 50 if "batch" in method else "Hi", **ENDLESS)

    async def scenario():
        task = asyncio.create_task(work())
        await asyncio.to_thread(wait_until, lambda: smollm.stats().num_running)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: is_idle(smollm))
        assert task.cancelled()

    smollm.load()
    asyncio.run(scenario())


def test_ctrl_c_aborts_and_the_model_goes_on(smollm):
    def interrupt():
        wait_until(lambda: smollm.stats().num_running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    smollm.load()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            smollm.generate("Hi", **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_until(lambda: is_idle(smollm))
    assert smollm(STORY_PROMPT, max_new_tokens=12) == STORY_GREEDY


def test_a_long_prompt_is_tokenized_off_the_event_loop(tiny_folder):
    threads = set()

    class Watched(LLM):
        def load_tokenizer(self, **kwargs):
            tokenizer = super().load_tokenizer(**kwargs)
            encode = tokenizer.encode
            tokenizer.encode = lambda *args, **kw: threads.add(threading.current_thread()) or encode(*args, **kw)
            return tokenizer

    with Watched(tiny_folder, max_new_tokens=1) as llm:
        llm.load()
        threads.clear()
        asyncio.run(llm.agenerate("word " * 400))
        asyncio.run(llm.achat("word " * 400))
    assert threads
    assert threading.current_thread() not in threads


def test_closing_fails_what_runs_and_what_follows():
    llm = LLM(checkpoint(SMOLLM))
    deltas = llm.generate_iterator("Hi", **ENDLESS)
    next(deltas)
    llm.close()
    for use in (lambda: list(deltas), lambda: llm("Hi"), lambda: llm.embeddings("Hi")):
        with pytest.raises(GenerationError, match="closed"):
            use()


def test_a_stream_outlives_its_llm_and_then_frees_the_engine(tiny_folder):
    async def read():
        stream = await LLM(tiny_folder).open_generation("Hi", max_new_tokens=50, ignore_eos=True)
        gc.collect()
        return await stream.collect()

    def engines():
        gc.collect()
        return {thread for thread in threading.enumerate() if thread.name == "openllm-engine"}

    before = engines()
    assert len(asyncio.run(read()).outputs[0].token_ids) == 50
    wait_until(lambda: engines() <= before)


def test_smollm_needs_neither_torch_nor_transformers_and_exits_cleanly_in_mid_stream():
    script = """
        import sys, openllm
        llm = openllm.LLM(sys.argv[1], temperature=0)
        print(llm("Once upon a time", max_new_tokens=12))
        print(llm.chat("Hi", response_format={"type": "choice", "choice": ["Hello"]}).text)
        print([name for name in ("torch", "transformers", "bentoml") if name in sys.modules])
        unfinished = llm.generate_iterator("Hi", ignore_eos=True)
        next(unfinished)
    """
    assert run_python(script, checkpoint(SMOLLM)).splitlines() == [STORY_GREEDY, "Hello", "[]"]
