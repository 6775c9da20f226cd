"""From a GGUF file to a family's config and tensors. What differs by family is in that family's file."""
