"""The replicas as an application of Ray Serve, which routes to them, checks their health and scales them."""

import contextlib
import io
import logging
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from openllm.server.config import ServiceSettings
from openllm.server.ray.messages import Brief
from openllm.server.ray.replica import Replica, load_failure_in
from openllm.server.ray.shares import replica_range

logger = logging.getLogger("openllm.server")

_NUM_SPARE_PLACES = 64
_HEALTH_SECONDS = 2
_UPSCALE_SECONDS = 10
_QUIET_CONTROLLER = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}
"""It warns of its own use of Ray."""


class Application:
    def __init__(self, name: str, settings: ServiceSettings) -> None:
        self._name = name
        self._settings = settings
        has_serve = any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))
        self._ends_serve = not has_serve and settings.engine.ray_address is not None
        self._removed = threading.Event()
        self._removal = threading.Lock()

    def deploy(self, brief: Brief, variables: Mapping[str, str]) -> DeploymentHandle:
        """Return once the least number of replicas serve. Raise what kept one from loading."""
        # Serve would log a traceback where we give one line, and a line for each request beside ours.
        logs = {"log_level": "INFO" if self._settings.server.debug else "CRITICAL", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(str(logs["log_level"]))
        # Serve's own HTTP proxy takes in a body of any size before a key is checked, and its port is the cluster's.
        serve.start(proxy_location="Disabled", logging_config=logs, controller_options=_QUIET_CONTROLLER)
        resources = {"num_cpus": brief.reservation.num_cpus, "num_gpus": brief.reservation.num_gpus}
        deployment = serve.deployment(Replica).options(
            ray_actor_options={**resources, "runtime_env": {"env_vars": dict(variables)}},
            logging_config=logs,
            **self._options(),
        )
        try:
            handle = serve.run(deployment.bind(brief), name=self._name, route_prefix=None)
        except RuntimeError as error:
            raise load_failure_in(str(error)) or error from None
        threading.Thread(target=self._log_changes, name="openllm-replica-log", daemon=True).start()
        return handle

    def remove(self) -> None:
        """Leave the cluster as it was found. A second caller waits for the first."""
        with self._removal:
            if self._removed.is_set():
                return
            self._removed.set()
            if self._name in serve.status().applications:
                serve.delete(self._name)
            if self._ends_serve and not serve.status().applications:
                # Ray prints the end of Serve's controller as a failure.
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    serve.shutdown()

    def _options(self) -> dict[str, Any]:
        engine, (least, most) = self._settings.engine, replica_range(self._settings)
        # More than an engine takes, so that it is the engine that refuses: at once, and counting each choice.
        num_places = engine.max_num_seqs + engine.max_queue + _NUM_SPARE_PLACES
        scaling = {
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": engine.max_num_seqs,
            "upscale_delay_s": _UPSCALE_SECONDS,
        }
        return {
            **({"num_replicas": least} if least == most else {"autoscaling_config": scaling}),
            "max_ongoing_requests": num_places,
            "max_queued_requests": num_places * most,
            "health_check_period_s": _HEALTH_SECONDS,
            "graceful_shutdown_timeout_s": self._settings.server.server_timeout,
            "graceful_shutdown_wait_loop_s": 0.5,
            "max_constructor_retry_count": 1,  # Once a replica has served, Ray tries without end.
        }

    def _log_changes(self) -> None:
        last = self._state()
        while not self._removed.wait(_HEALTH_SECONDS):
            if (state := self._state()) not in (last, None):
                logger.info("Replicas: %s", last := state)

    def _state(self) -> str | None:
        with contextlib.suppress(KeyError, ray.exceptions.RayError):  # It was deleted, or Serve is restarting.
            status = serve.status().applications[self._name].deployments[Replica.__name__]
            counts = (f"{count} {state.lower()}" for state, count in sorted(status.replica_states.items()))
            return f"{', '.join(counts) or 'none'}. {load_failure_in(status.message) or ''}".strip()
        return None
