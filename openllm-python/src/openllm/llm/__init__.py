"""`LLM` and its parts: loading, checking a request, its streams, and the bridge from blocking code."""
