"""vLLM's `AsyncLLM`, in a process of its own. Only `host` and the modules that it alone uses import vLLM."""
