"""The paged runner: an unmodified transformers decoder on a packed batch, over a paged KV cache."""
