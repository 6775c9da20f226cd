"""The parts of `LLM`: loading, checking a request, its streams, and the bridge from blocking code."""
