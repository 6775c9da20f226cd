"""Adapters for other frameworks. Each translates to and from a `Connection`, which hides where the model runs."""
