"""Serves an `LLM`. `start` runs it. The other modules here are what HTTP, gRPC and Ray share.

The supervising process imports this package, so this file imports nothing.
"""
