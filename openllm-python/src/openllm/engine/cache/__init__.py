"""The KV cache: its size, and who holds which block."""
