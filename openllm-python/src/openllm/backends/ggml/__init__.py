"""The ggml backend: llama.cpp computes a GGUF model's steps, under our own engine."""
