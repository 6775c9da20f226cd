"""What the suite's server runs: a random model that follows the script in its folder, and notes each turn there."""

import contextlib
import json
import time
from pathlib import Path

import openllm
from tools.steering import steered

_STEERING = contextlib.ExitStack()


class SteeredLLM(openllm.LLM):
    def llm_post_init(self):
        _STEERING.enter_context(steered(self.reply_to))

    def reply_to(self, prompt):
        script, text = json.loads(Path("script.json").read_text()), self.detokenize(prompt)
        # An agent also asks for titles and the like, without tools.
        steps = next((steps for task, steps in script["tasks"].items() if task in text and "<tools>" in text), None)
        number = text.count("</tool_response>")
        answer = steps[min(number, len(steps) - 1)] if steps else "A small edit"
        thought = f"This is step {number}, so I go on.\n</think>\n\n" if text.endswith("<think>\n") else ""
        reply = self.tokenize(f"{thought}{answer}<|im_end|>", False)
        if steps:
            time.sleep(max(0, script["silent_until"] - time.time()))
        with Path("turns.jsonl").open("a") as turns:
            print(json.dumps({"is_step": bool(steps), "prompt": prompt, "reply": reply}), file=turns)
        return reply
