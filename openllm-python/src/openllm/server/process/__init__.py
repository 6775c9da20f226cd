"""The supervisor, and what each of its workers does before it serves."""
