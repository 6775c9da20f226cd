"""A long run of mixed traffic against one server. See docs/operations.md."""
