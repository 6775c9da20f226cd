"""Has GPTQModel quantise SmolLM2, load each result, and save its own logits beside it.

It is a program, `make_checkpoints.py MODEL FOLDER NAME...`, because GPTQModel patches transformers at import.
"""

import sys
from pathlib import Path

import numpy as np

WHOLE = "gptq-whole"
RECIPES = {
    WHOLE: {"group_size": 64, "desc_act": True},
    "gptq-asymmetric": {"group_size": 32, "sym": False},
    "gptq-v2": {"group_size": 128, "sym": False, "desc_act": True, "format": "gptq_v2"},
    "gptq-mixed": {
        "group_size": -1,
        "act_group_aware": False,
        "dynamic": {r"-:.*0\.self_attn.*": {}, r"+:.*mlp.*": {"bits": 8, "group_size": 64}},
    },
    "awq": {"method": "awq", "format": "gemm", "group_size": 64, "sym": False},
}
"""All but the first are of the model's first layers only."""
NUM_FIRST_LAYERS = 2

CALIBRATION = [
    "The ferry left the harbour at dawn, carrying mail, two cows and a teacher who had never seen the islands. By noon "
    "the wind had turned, and the captain, who had made the crossing for thirty years, took the long way round.",
    "To find the mean of a list, add its numbers and divide by how many there are. In Python: def mean(values): return "
    "sum(values) / len(values). For 3, 5 and 10 that gives 6. An empty list has no mean, so the call raises an error.",
    "Why is the sky blue? Sunlight holds every colour, and the molecules of the air scatter short waves more than long "
    "ones. At sunset the light passes through more air, so most of the blue is gone before it reaches your eyes.",
]
TEXT = "Paris is the capital of France, and the river that runs through it is called the Seine. Many people visit it."


def main(source, folder, names):
    import torch
    import transformers
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    tokenizer, cut = transformers.AutoTokenizer.from_pretrained(source), folder / "first-layers"
    transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=NUM_FIRST_LAYERS).save_pretrained(cut)
    tokenizer.save_pretrained(cut)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    for name in names:
        recipe, path = RECIPES[name], str(folder / name)
        backend = BACKEND.AWQ_TORCH if recipe.get("method") == "awq" else BACKEND.GPTQ_TORCH
        config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, pack_impl="original", **recipe)
        model = GPTQModel.load(str(source if name == WHOLE else cut), config)
        model.quantize(CALIBRATION, backend=backend)
        model.save(path)
        loaded = GPTQModel.load(path, device="cpu", backend=backend, dtype=torch.float16).model.float()
        with torch.inference_mode():
            np.savez(folder / f"{name}.npz", tokens=tokens[0], logits=loaded(tokens).logits[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
