"""A chat's images reach the model as the checkpoint's own processor makes them, and are prepared once."""

import asyncio
import threading

import pytest
import torch

from openllm import LLM, ContextLengthError, ImageCaps, OverloadedError, UnsupportedError, ValidationError
from openllm.backends import backend_names
from openllm.llm.images import kept, prepared
from openllm.llm.images.sight import Sight
from openllm.llm.llm import traits_of
from openllm.text.images.picture import Picture
from openllm.text.templates.conversation import Conversation
from tests.support.library import run_python, wait_until
from tests.support.models import SMOLVLM, checkpoint
from tests.support.pictures import drawn_word, png, shade, turn
from tests.support.sight import one_tile_smolvlm
from tests.support.towers import noise, reference_model, reference_processor, seeing_folder

OPTIONS = {"temperature": 0, "max_new_tokens": 4, "threads": 1}


@pytest.fixture(scope="module")
def seeing():
    with LLM(seeing_folder("idefics3"), **OPTIONS) as llm:
        yield llm


@pytest.fixture
def decoded(monkeypatch):
    """The thread of each decoding of a file."""
    threads, decode = [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda self: threads.append(threading.current_thread()) or decode(self))
    return threads


def requests_of(llm, monkeypatch):
    backend = llm._loader.pipeline().backend
    requests, submit = [], backend.submit
    monkeypatch.setattr(backend, "submit", lambda request: requests.append(request) or submit(request))
    return requests


def their_inputs(folder, messages):
    processor = reference_processor(folder)
    pictures = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False)


@pytest.mark.parametrize("name", ["real", "gemma3", "gemma4", "qwen3_5"])
def test_the_token_ids_are_those_of_the_checkpoints_processor(name):
    folder = checkpoint(SMOLVLM) if name == "real" else seeing_folder(name)
    messages = [
        turn(noise(90, 9), "What?\n"),
        turn("A line.", role="assistant"),
        turn("And\n", noise(5, 40), noise(8, 70)),
    ]
    assert LLM(folder).tokenize_chat(messages) == their_inputs(folder, messages)["input_ids"][0].tolist()


def test_smolvlm_reads_a_word_as_in_transformers(tmp_path):
    folder = one_tile_smolvlm(tmp_path / "smolvlm")
    question = "What word is written in the image?"
    inputs = their_inputs(folder, [turn(drawn_word("HARBOR").convert("RGB"), question)])
    with torch.no_grad():
        reply_ids = reference_model(folder).generate(**inputs, do_sample=False, max_new_tokens=12)
    with LLM(folder, temperature=0, max_new_tokens=12) as llm:
        reply = llm.chat([turn(png(drawn_word("HARBOR", ground=(0, 0, 0, 0))), question)])
        expected = llm.detokenize(reply_ids[0, reply.usage.prompt_tokens :].tolist(), skip_special_tokens=True)
        assert llm.runner_name == "fused"
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.text == expected
    assert "harbor" in reply.text.lower()


def test_every_form_of_an_image_and_every_method_give_one_reply(seeing, tmp_path):
    image = noise(40, 30)
    (file := tmp_path / "noise.png").write_bytes(data := png(image))

    def logprobs(*deltas):
        return [each for delta in deltas for each in delta.logprobs or ()]

    def ask(given):
        return [turn(given, "What?")]

    expected = logprobs(seeing.chat(ask(image), logprobs=1))
    by_url = [{"role": "user", "content": "What?", "images": [Picture(data).to_url()]}]
    for reply in seeing.chat_batch([ask(data), ask(file), by_url], logprobs=1):
        assert logprobs(reply) == expected
    assert logprobs(*seeing.chat_iterator(ask(file), logprobs=1)) == expected
    assert logprobs(asyncio.run(seeing.achat(ask(image), logprobs=1))) == expected
    assert logprobs(seeing.chat(ask(noise(40, 30, seed=1)), logprobs=1)) != expected


def test_a_request_says_where_each_image_lies(seeing, monkeypatch):
    requests, pictures = requests_of(seeing, monkeypatch), [Picture(shade(1)), Picture(shade(2, (50, 9)))]
    messages = [turn("<image>", pictures[0], "or <fake_token_around_image>", pictures[1])]
    reply = seeing.chat(messages)
    [request], [image_id] = requests, seeing.tokenize("<image>", add_special_tokens=False)
    assert request.token_ids == seeing.tokenize_chat(messages)
    assert len(request.token_ids) == reply.usage.prompt_tokens
    assert [image.digest for image in request.images] == [picture.digest for picture in pictures]
    assert [image.picture().size for image in request.images] == [(8, 8), (50, 9)]
    rows = [request.token_ids[image.start : image.end].count(image_id) for image in request.images]
    assert rows == [9 * len(image.inputs["tiles"]) for image in request.images]
    assert sum(rows) == request.token_ids.count(image_id)


def test_a_fork_after_an_image_is_marked_among_the_expanded_tokens(monkeypatch):
    opening = turn(shade(1), "Be brief.", role="system")
    with LLM(seeing_folder("qwen3_5"), **OPTIONS) as llm:
        requests = requests_of(llm, monkeypatch)
        llm.chat([opening, turn("What?")])
        [mark], [image] = requests[0].marks, requests[0].images
        assert mark > image.end
        assert llm.detokenize(requests[0].token_ids[mark:]).startswith("What?")


def test_an_image_is_decoded_once_for_each_salt_and_never_on_the_event_loop(seeing, decoded):
    first = [turn(shade(10), "What?")]
    seeing.tokenize_chat(first)
    assert len(decoded) == 1
    reply = seeing.chat(first)
    second = seeing.chat([*first, turn("So.", role="assistant"), turn("Why?")])
    assert len(decoded) == 1
    assert second.usage.cached_tokens > reply.usage.prompt_tokens - 16
    assert asyncio.run(seeing.achat(first, cache_salt="other")).usage.cached_tokens == 0
    assert [thread.name.startswith("openllm-images") for thread in decoded] == [False, True]


def test_only_the_last_used_images_are_kept(seeing, decoded, monkeypatch):
    monkeypatch.setattr(kept, "MAX_KEPT_BYTES", 2 * 2**16)
    counts = []
    for level in (20, 21, 20, 22, 20, 21):
        seeing.tokenize_chat([turn(shade(level))])
        counts.append(len(decoded))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_requests_are_refused_while_others_hold_too_many_images(seeing, monkeypatch):
    monkeypatch.setattr(kept, "MAX_KEPT_BYTES", 0)
    seeing.tokenize_chat([turn(shade(30))])
    monkeypatch.setattr(prepared, "MAX_HELD_BYTES", 2**16)

    async def run():
        stream = await seeing.open_chat([turn(shade(31), shade(32))])
        with pytest.raises(OverloadedError, match="Too many images"):
            await seeing.open_chat([turn(shade(33))])
        await stream.collect()

    def is_taken():
        try:
            return seeing.chat([turn(shade(33))]).usage.completion_tokens
        except OverloadedError:
            return False

    asyncio.run(run())
    wait_until(is_taken)


def test_images_that_cannot_fit_are_refused_before_all_are_decoded(seeing, decoded):
    messages = [turn(*(shade(level) for level in range(100, 250)))]
    with pytest.raises(ContextLengthError, match=r"2048 tokens, but the text and \d+ of the 150 images"):
        seeing.chat(messages)
    assert traits_of(seeing).count_tokens(Conversation.read(messages), 2048) > 2048
    assert 0 < len(decoded) < 50
    decoded.clear()
    with pytest.raises(ContextLengthError):
        seeing.chat([turn(shade(40), "a" * 3000)])
    with pytest.raises(ValidationError, match="limit of 1 images"):
        seeing.chat([turn(shade(40), shade(41))], image_caps=ImageCaps(max_count=1))
    assert not decoded


def test_an_image_that_is_cut_short_is_named_before_any_of_a_batch_runs(seeing, monkeypatch):
    requests = requests_of(seeing, monkeypatch)
    with pytest.raises(ValidationError, match=r"^conversations\[1\]: The image at messages\[0\].content\[1\] cannot"):
        seeing.chat_batch(["Hi", [turn("What?", png(noise(40, 40))[:2000])]])
    assert not requests


def test_hooks_see_the_text_and_keep_the_images(monkeypatch):
    class Polite(LLM):
        def sanitize_parameters(self, prompt, **kwargs):
            return f"Please: {prompt}", kwargs, {}

        def generate(self, prompt, **kwargs):
            super().generate("A question of its own", max_new_tokens=1)
            return super().generate(f"{prompt}<image>" if "twice" in prompt else f"Note. {prompt}", **kwargs)

    with Polite(seeing_folder("idefics3"), **OPTIONS) as llm:
        requests = requests_of(llm, monkeypatch)
        llm.chat([turn(shade(1), "<image>?")])
        own, request = requests
        expected = llm.tokenize_chat([turn(shade(1), "Please: <image>?")])
        assert (len(own.images), len(request.images)) == (0, 1)
        assert request.token_ids == [*llm.tokenize("Note. "), *expected]
        with pytest.raises(ValidationError, match="2 of <image> for 1 images"):
            llm.chat([turn(shade(1), "twice")])


def test_a_model_that_cannot_see_says_so(tiny, tiny_folder, seeing):
    with pytest.raises(UnsupportedError, match=f"{tiny_folder.name} takes only text"):
        tiny.chat([turn(shade(1))])
    assert (traits_of(tiny).sees(), traits_of(seeing).sees()) == (False, True)


@pytest.mark.parametrize("backend", sorted({*backend_names()} - {"pt", "vllm"}))
def test_every_other_backend_refuses_by_its_name_before_it_looks_at_the_model(backend):
    sight = Sight("org/model", backend, find=pytest.fail)
    assert not sight.is_able()
    with pytest.raises(UnsupportedError, match=f"^The {backend} backend takes no images"):
        sight.placeholder()


def test_a_chat_about_an_image_imports_no_torch(seeing):
    source = """
        import sys, openllm
        assert "PIL" not in sys.modules
        from PIL import Image
        content = [{"type": "image", "image": Image.new("RGB", (9, 9))}]
        openllm.LLM(sys.argv[1], threads=1).chat([{"role": "user", "content": content}], max_new_tokens=1)
        print({"torch", "transformers"} & sys.modules.keys())
    """
    assert run_python(source, seeing.model_id) == "set()\n"
