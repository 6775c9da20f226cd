"""Bentos. `building` makes one, and `serving` opens it."""
