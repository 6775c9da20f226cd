"""The HTTP server. `launch.start` runs it; `app.create_app` makes its ASGI application from an `LLM`.

The supervising process imports this package, so this file imports nothing.
"""
