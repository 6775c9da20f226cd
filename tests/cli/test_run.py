"""`openllm run`, with a real model."""

import json
import re
import shutil

import pytest

from openllm import LLM
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.program import on_terminal, openllm, plain, until_exit
from tests.support.tiny import tiny_adapter, tiny_checkpoint

CTRL_C, CTRL_D, UP, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b\r"

# The model sees the messages' bare text, so what it answers shows what it was sent.
BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    template = tmp_path_factory.mktemp("run") / "bare.jinja"
    template.write_text(BARE_TEMPLATE + "\n", encoding="utf-8-sig", newline="\r\n")
    return ["run", checkpoint(SMOLLM), "--chat-template", template, "--temperature", 0]


def test_one_answer_into_a_pipe_is_only_the_answer(run):
    assert openllm(*run, "--max-new-tokens", 12, *STORY_PROMPT.split()).ok == STORY_GREEDY + "\n"


def test_a_piped_prompt_follows_the_system_message(run):
    result = openllm(*run, "--max-tokens", 12, "--system", "Once upon", "-o", "porcelain", stdin=b" a time\r\n")
    assert result.ok == STORY_GREEDY


def test_piped_text_follows_the_prompt(run):
    reply = json.loads(openllm(*run, "--max-tokens", 2, "-o", "json", "Once", stdin=b"upon").ok)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 2)


def test_the_adapter_answers_and_a_second_is_refused(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "llama", tokenizer=SMOLLM)
    adapter = tiny_adapter(tmp_path / "pirate", model)
    with LLM(model, adapter_map={str(adapter): "pirate"}, temperature=0, max_new_tokens=6) as llm:
        base, adapted = (llm.chat("Hi", adapter_name=name).text for name in (None, "pirate"))
    command = ["run", model, "Hi", "--temperature", 0, "--max-tokens", 6, "--adapter-id", adapter]
    assert openllm(*command, "-o", "porcelain").ok == adapted != base
    assert json.loads(openllm(*command, "-o", "json").ok)["text"] == adapted
    assert "one adapter" in openllm(*command, "--adapter-id", shutil.copytree(adapter, tmp_path / "poet")).error


def test_a_prompt_where_the_model_belongs_is_explained():
    assert "name a model first" in openllm("run", "Why is the sky blue?").error


def test_a_near_miss_family_gets_a_suggestion():
    assert "Did you mean 'smollm'?" in openllm("run", "smolm", "Hi", HF_HUB_OFFLINE="1").error


class Chat:
    def __init__(self, terminal):
        self.terminal = terminal
        self.wait()

    def wait(self):
        """All that is printed before the next prompt."""
        self.terminal.expect_exact("\x1b[?2004h")  # the line editor asks for bracketed paste as it begins
        return plain(self.terminal.before.rpartition("\x1b[?2004l")[2]).strip("\n")

    def type(self, keys):
        self.terminal.send(keys + "\r")
        return self.wait()

    def answer(self, keys):
        return self.type(keys).rpartition("\n")[0]


@pytest.fixture(scope="module")
def session(run):
    with on_terminal(*run, "--max-model-len", 1024) as terminal:
        yield Chat(terminal)
        terminal.send(CTRL_D)
        assert until_exit(terminal)[0] == 0


@pytest.fixture
def chat(session):
    for command in ("/clear", "/system", "/set max_new_tokens=3 ignore_eos=true"):
        session.type(command)
    return session


def test_an_answer_has_its_speed_under_it(chat):
    answer, speed = chat.type(STORY_PROMPT).split("\n")
    assert answer == ", I was"
    assert re.fullmatch(r"3 tokens, [\d.]+ tokens/s, first after [\d.]+ s, cut at the length limit", speed)


def test_the_model_sees_earlier_turns_until_they_are_cleared(chat):
    assert [chat.answer(STORY_PROMPT), chat.answer(" a young man,")] == [", I was", " a young woman"]
    assert chat.answer("/retry") == " a young woman"
    chat.type("/clear")
    assert chat.answer(STORY_PROMPT) == ", I was"


def test_the_system_message_comes_first(chat):
    chat.type("/system Once upon")
    assert chat.answer(" a time") == ", I was"


def test_up_recalls_a_line(chat):
    chat.type(STORY_PROMPT)
    chat.type("/clear")
    assert chat.answer(UP + UP) == ", I was"


def test_pasted_lines_are_one_message_like_typed_ones(chat):
    typed = chat.answer(f"one{ALT_ENTER}two{ALT_ENTER}three")
    chat.type("/clear")
    assert chat.answer("\x1b[200~one\r\ntwo\r\nthree\x1b[201~") == typed


def test_ctrl_c_stops_the_answer_and_not_the_program(chat):
    chat.type("/set max_new_tokens 1000")
    chat.terminal.send(STORY_PROMPT + "\r")
    chat.terminal.expect_exact(", I was")
    chat.terminal.sendintr()
    assert chat.wait().endswith("\nStopped.")
    chat.terminal.send(CTRL_C)
    assert chat.wait() == "Ctrl-D or /exit leaves."
    chat.type("/set max_new_tokens=3")
    assert chat.answer("/retry") == ", I was"


def test_a_full_context_forgets_old_turns_but_a_huge_message_does_not(chat):
    chat.type(STORY_PROMPT)
    assert re.fullmatch(r"Error: .*1024.*", chat.type("\x1b[200~" + " word" * 1100 + "\x1b[201~"))
    assert chat.answer(" a young man,") == " a young woman"
    chat.type("/set max_new_tokens=1014 stop=was")
    assert chat.type(STORY_PROMPT).startswith("The context is full, so the 2 oldest turns are forgotten.\n, I \n")
    chat.type("/set stop=")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/claer", "Did you mean '/clear'?"),
        ("/set temprature=1", "Did you mean 'temperature'?"),
        ("/set temperature=9", "at most 2"),
        ("/set stop='", "No closing quotation"),
        ("/set n=2", "one answer at a time"),
        ("/retry", "no answer to replace"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(chat, line, message):
    assert re.fullmatch(f"Error: .*{re.escape(message)}.*", chat.type(line))
    assert chat.answer(STORY_PROMPT) == ", I was"
