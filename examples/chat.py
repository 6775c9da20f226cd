"""Stream an answer, then continue several prompts in one batch. Run: python examples/chat.py [MODEL]"""

import sys

import openllm

with openllm.LLM(*sys.argv[1:], temperature=0) as llm:
    for delta in llm.chat_iterator([{"role": "user", "content": "What is the capital of France?"}]):
        print(delta.text, end="", flush=True)
    print()

    for output in llm.generate_batch(["Once upon a time", "A good bread needs"], max_new_tokens=12):
        print(output.prompt + output.outputs[0].text)
