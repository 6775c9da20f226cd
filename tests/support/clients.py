"""Lets one test drive a synchronous and an asynchronous client alike."""

import asyncio
import inspect


class Awaited:
    """An asynchronous client, with everything that it returns awaited on one event loop."""

    def __init__(self, target, runner: asyncio.Runner):
        self._target = target
        self._runner = runner

    def __getattr__(self, name):
        value = getattr(self._target, "aclose" if name == "close" else name)
        if name == "helpers":
            return Awaited(value, self._runner)
        if inspect.ismethod(value):
            return lambda *args, **kwargs: self._settle(value(*args, **kwargs))
        return self._settle(value)

    def _settle(self, value):
        if inspect.isasyncgen(value):
            return self._iterate(value)
        return self._run(value) if inspect.isawaitable(value) else value

    def _run(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    def _iterate(self, stream):
        try:
            while (item := self._run(anext(stream, None))) is not None:
                yield item
        finally:
            self._run(stream.aclose())


def open_client(stack, client_class, *args, **kwargs):
    """A client with a synchronous face, which the ExitStack closes."""
    client = client_class(*args, **kwargs)
    if hasattr(client, "aclose"):
        client = Awaited(client, stack.enter_context(asyncio.Runner()))
    stack.callback(client.close)
    return client
