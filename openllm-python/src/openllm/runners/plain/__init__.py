"""The plain runner: any transformers model, with a cache of its own for each sequence."""
