"""What a random Qwen3.5 computes in each turn under its real template, with thinking on. Its replies are steered."""

import pytest
import transformers

from openllm import LLM
from openllm.text.templates.chat_format import common_length
from tests.support.families import QWEN3_5
from tests.support.llama_cpp_source import chat_templates
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_checkpoint
from tools.steering import steered

SYSTEM = {"role": "system", "content": "You look after a small library, and answer in few words. " * 20}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_book",
            "description": "Look a book up by its shelf.",
            "parameters": {"type": "object", "properties": {"shelf": {"type": "string"}}, "required": ["shelf"]},
        },
    }
]
THOUGHT = "The reader wants something, and I should weigh how best to help with it. " * 4
CALL = "<tool_call>\n<function=find_book>\n<parameter=shelf>\nB{}\n</parameter>\n</function>\n</tool_call>"


class Talk:
    def __init__(self, llm):
        self.llm = llm
        self.last = []

    def turn(self, messages, answer):
        """Return the reply as a message, and how many tokens were computed that the last turn shared."""
        reply, prompts = self.llm.tokenize(f"{THOUGHT.strip()}\n</think>\n\n{answer}<|im_end|>", False), []
        with steered(lambda prompt: prompts.append(prompt) or reply):
            output = self.llm.chat(messages, tools=TOOLS, max_new_tokens=400)
        num_shared, self.last = common_length(self.last, prompts[0]), prompts[0] + reply
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in output.tool_calls
        ]
        message = {"role": "assistant", "content": output.text, "reasoning_content": output.reasoning}
        return message | ({"tool_calls": calls} if calls else {}), num_shared - output.usage.cached_tokens


@pytest.fixture
def talk(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    tokenizer.add_tokens([f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")])
    tokenizer.chat_template = chat_templates()["Qwen3.5-4B"]
    tokenizer.save_pretrained(tmp_path)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": tokenizer.eos_token_id}
    with LLM(tiny_checkpoint(tmp_path, "qwen3_5_text", **QWEN3_5 | sizes)) as llm:
        llm.load()
        assert llm.runner_name == "fused"
        yield Talk(llm)


def test_a_chat(talk):
    messages, repeated = [SYSTEM], []
    for number in range(10):
        messages.append({"role": "user", "content": f"Tell me about book {number}." + " Please." * number})
        message, num_again = talk.turn(messages, f"Book {number} is a good one. " * 5 + "Read it.")
        assert message["reasoning_content"].strip() == THOUGHT.strip()
        messages.append(message)
        repeated.append(num_again)
    print("Computed again:", repeated)
    assert max(repeated) <= 32


@pytest.mark.parametrize("returns_thoughts", [True, False])
def test_a_tool_loop_and_the_question_after_it(talk, returns_thoughts):
    messages, repeated = [SYSTEM, {"role": "user", "content": "Where is the atlas?"}], []
    for number in range(10):
        message, num_again = talk.turn(messages, CALL.format(number))
        (call,) = message["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Not on this shelf. " * (3 + number)}
        messages += [message if returns_thoughts else message | {"reasoning_content": None}, result]
        repeated.append(num_again)
    message, num_again = talk.turn(messages, "It is lost.")
    repeated += [num_again, talk.turn([*messages, message, {"role": "user", "content": "Buy one."}], "I will.")[1]]
    print("Computed again:", repeated)
    assert max(repeated) <= 32


def test_a_new_conversation_with_the_same_system_text_and_tools(talk):
    for number in range(3):
        _, num_again = talk.turn([SYSTEM, {"role": "user", "content": f"{number}: who wrote this? " * 30}], "Nobody.")
        assert num_again < 16
