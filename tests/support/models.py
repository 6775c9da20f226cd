"""The real checkpoints that tests use."""

from functools import cache

from tools import hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
PYTHIA = "EleutherAI/pythia-70m"
DISTILGPT2 = "distilbert/distilgpt2"
FLAN_T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

STORY_PROMPT = "Once upon a time"
STORY_GREEDY = ", I was a young man, a young woman, and"
"""SmolLM's first 12 greedy tokens after STORY_PROMPT, by transformers in float32."""


@cache
def checkpoint(model_id):
    """A folder with the model's files."""
    return hub.download(model_id, ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"])
