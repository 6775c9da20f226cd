"""The HTTP server: its guards, bodies, framing and dialects."""
