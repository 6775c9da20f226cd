"""The front process: it deploys the replicas, then relays to them from the supervisor's socket.

Its arguments are a worker's. Whatever imports Ray is imported late, once `cluster` has set Ray's variables.
"""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from openllm.machine.devices import detect_machine
from openllm.server.config import ServiceSettings
from openllm.server.http.dialects import ROUTES
from openllm.server.http.gate import Gate
from openllm.server.http.server import HttpServer
from openllm.server.process.channel import SupervisorChannel, kill_descendants
from openllm.server.ray.cluster import join_cluster, start_cluster
from openllm.server.ray.messages import Brief
from openllm.server.ray.shares import Reservation, share_cluster, share_machine

logger = logging.getLogger("openllm.server")


class Front:
    def __init__(self, supervisor: SupervisorChannel[ServiceSettings], cleanup: contextlib.ExitStack) -> None:
        self._supervisor = supervisor
        self._settings = supervisor.settings
        self._cleanup = cleanup

    def run(self, listener: socket.socket) -> None:
        server, address = self._settings.server, self._settings.engine.ray_address
        brief, variables = self._start_cluster() if address is None else (self._join_cluster(address), {})
        from openllm.server.ray.application import Application
        from openllm.server.ray.relay import Relay

        # Named for where it is served, so that a restart replaces what a killed front has left.
        host, port = listener.getsockname()[:2]
        application = Application(f"openllm-{socket.gethostname()}-{host}-{port}", self._settings)
        self._cleanup.callback(application.remove)
        if address is not None:
            self._supervisor.orphan_cleanup.callback(application.remove)
        replicas = application.deploy(brief, variables)
        loaded = replicas.describe.remote().result()
        relay = Relay(replicas, application.is_ready, server.server_timeout, replicas.image_room.remote().result())
        if address is not None:
            self._supervisor.orphan_cleanup.callback(relay.abandon)
        app = Gate(relay, settings=server, routes=ROUTES)
        HttpServer(app, server, on_ready=lambda: self._supervisor.report_loaded(loaded)).run(sockets=[listener])

    def _start_cluster(self) -> tuple[Brief, Mapping[str, str]]:
        machine, debug = detect_machine(), self._settings.server.debug
        placements = share_machine(self._settings, machine)
        # Not TMPDIR, which may be too long for the paths of Ray's sockets.
        folder = Path(tempfile.mkdtemp(prefix="openllm-ray-", dir=os.environ.get("RAY_TMPDIR") or "/tmp"))
        if debug:
            logger.debug("Ray's logs will stay in %s.", folder)
        else:
            self._at_any_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
        self._cleanup.callback(kill_descendants)
        start_cluster(folder, len(placements), debug=debug)
        seats = {folder / f"seat-{index}.lock": placement for index, placement in enumerate(placements)}
        # Left alone, Ray would give a replica's libraries one thread.
        num_threads = os.environ.get("OMP_NUM_THREADS") or str(placements[0].num_threads or machine.num_cpus)
        return Brief.of(self._settings, Reservation(1), seats), {
            "HOME": str(Path.home()),
            "OMP_NUM_THREADS": num_threads,
        }

    def _join_cluster(self, address: str) -> Brief:
        join_cluster(address, debug=self._settings.server.debug)
        import ray

        from openllm.server.ray.pins import ClusterPins

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return attrs.evolve(Brief.of(self._settings, share_cluster(self._settings, nodes), {}), pins=ClusterPins())

    def _at_any_exit(self, undo: Callable[[], None]) -> None:
        self._cleanup.callback(undo)
        self._supervisor.orphan_cleanup.callback(undo)


def main(channel: socket.socket, listener: socket.socket) -> int:
    os.setsid()  # Or Ctrl-C would reach Ray's processes too, and end the requests that should finish.
    supervisor = SupervisorChannel(channel, ServiceSettings)
    listener.set_inheritable(False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with contextlib.ExitStack() as cleanup:
            Front(supervisor, cleanup).run(listener)
    except SystemExit:  # SIGTERM, by our handler or by Ray's.
        pass
    except Exception as error:
        return supervisor.report_failure(error)
    return 0


if __name__ == "__main__":
    status = main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
    # Ray's exit handlers would wait for a cluster that is gone.
    os._exit(status)
