"""The process in which vLLM lives. Its argument is the socket to the backend."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import uvloop

from openllm.backends.vllm import messages
from openllm_core.exceptions import ModelLoadError, OpenLLMException

logger = logging.getLogger("openllm")

_SHUTDOWN_SECONDS = 20


class _Listener:
    """Passes commands on, and ends the process group once the backend has hung up or died."""

    def __init__(self, incoming: Iterator[Any]) -> None:
        self.commands: asyncio.Queue[messages.Start | messages.Stop | None] = asyncio.Queue()
        self.is_loaded = False
        self._incoming = incoming
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, name="openllm-listener", daemon=True).start()

    def _listen(self) -> None:
        try:
            for command in self._incoming:
                self._loop.call_soon_threadsafe(self.commands.put_nowait, command)
            if self.is_loaded:  # vLLM frees its shared memory and its socket files if it is given the time.
                self._loop.call_soon_threadsafe(self.commands.put_nowait, None)
                time.sleep(_SHUTDOWN_SECONDS)
        finally:
            _end_group()


async def _serve(channel: socket.socket) -> None:
    incoming = messages.receive(channel)
    command: messages.Load = next(incoming)
    listener = _Listener(incoming)
    try:
        from openllm.backends.vllm.relay import Relay  # only now: it takes long, and the backend may die meanwhile

        relay = Relay(command, channel)
        loaded = await relay.prepare()
    except OpenLLMException as refusal:
        messages.send(channel, refusal)
    except Exception as error:
        logger.debug("vLLM did not load the model.", exc_info=error)
        summary = " ".join(str(error).split())[:600]
        messages.send(channel, ModelLoadError(f"vLLM could not load the model ({type(error).__name__}: {summary})"))
    else:
        listener.is_loaded = True
        messages.send(channel, loaded)
        await relay.serve(listener.commands)


def _end_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def main(channel: socket.socket) -> None:
    channel.set_inheritable(False)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logger.setLevel(logging.WARNING if os.environ.get("VLLM_LOGGING_LEVEL") == "WARNING" else logging.DEBUG)
    try:
        uvloop.run(_serve(channel))
    except Exception:
        logger.exception("The process that holds vLLM has failed.")
    finally:
        _end_group()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
