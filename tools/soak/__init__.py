"""A long run of mixed traffic against one server. See docs/internals/soak.md."""
