"""What the paged and the plain runner share: loading a transformers model, and placing it."""
