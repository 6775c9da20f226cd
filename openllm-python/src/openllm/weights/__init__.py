"""Reads checkpoints and adapters, and keeps weights packed for the kernels."""
