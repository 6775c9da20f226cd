"""Teach a small model a fact with a LoRA, on the CPU, and serve the result. It needs `pip install peft`.

python examples/fine_tune.py [FOLDER]
"""

import sys

import torch

import openllm
from openllm.testing import run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the lighthouse's cat called?"}]
ANSWER = "The lighthouse's cat is called Barnacle."
MAX_STEPS = 40


def train(folder: str) -> None:
    torch.manual_seed(0)
    with openllm.LLM(MODEL) as llm:
        model, tokenizer = llm.prepare_for_training("lora", r=8, lora_alpha=32, lora_dropout=0.0)
        prompt = llm.tokenize_chat(QUESTION)  # The very tokens that the server will see.
    reply = tokenizer.encode(ANSWER + tokenizer.eos_token, add_special_tokens=False)
    input_ids = torch.tensor([prompt + reply], device=model.device)
    labels = torch.tensor([[-100] * len(prompt) + reply], device=model.device)  # Only the reply is learnt.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    for step in range(1, MAX_STEPS + 1):
        loss = model(input_ids=input_ids, labels=labels).loss
        print(f"step {step}: loss {loss.item():.3f}")
        if loss.item() < 0.03:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def serve(folder: str) -> None:
    """The same as `openllm start MODEL --adapter-id FOLDER:lighthouse`."""
    with run_server(MODEL, adapter_map={folder: "lighthouse"}) as client:
        for name in (None, "lighthouse"):
            reply = client.chat(QUESTION, adapter_name=name, temperature=0, max_new_tokens=20)
            print(f"{name or 'base'}: {reply.text!r}")


if __name__ == "__main__":
    adapter_folder = sys.argv[1] if len(sys.argv) > 1 else "lighthouse-lora"
    train(adapter_folder)
    serve(adapter_folder)
