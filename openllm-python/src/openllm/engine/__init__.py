"""Our own inference engine. It works on token ids, and leaves the model to a runner."""
