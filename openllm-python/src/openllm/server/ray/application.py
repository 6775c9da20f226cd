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
from openllm_core.exceptions import ModelLoadError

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
        self._has_replicas = True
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
        except RuntimeError:
            cause = self._status().message.strip()
            raise load_failure_in(cause) or _unexplained(cause) from None
        threading.Thread(target=self._follow, name="openllm-replica-watch", daemon=True).start()
        return handle

    def is_ready(self) -> bool:
        """Whether any replica passes Ray's health checks."""
        return self._has_replicas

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

    def _follow(self) -> None:
        """Log what Ray does with the replicas."""
        told = None
        while not self._removed.wait(_HEALTH_SECONDS):
            with contextlib.suppress(KeyError, ray.exceptions.RayError):  # It was deleted, or Serve is restarting.
                status = self._status()
                self._has_replicas = status.replica_states.get("RUNNING", 0) > 0
                counts = (f"{count} {state.lower()}" for state, count in sorted(status.replica_states.items()))
                news = f"{', '.join(counts) or 'none'}. {load_failure_in(status.message) or ''}".strip()
                if news != told:
                    logger.info("Replicas: %s", told := news)

    def _status(self) -> Any:
        return serve.status().applications[self._name].deployments[Replica.__name__]


def _unexplained(cause: str) -> ModelLoadError:
    """A replica was killed, or failed before it reached our code."""
    last_line = cause.rpartition("\n")[2][:300]
    return ModelLoadError(f"A replica did not start ({last_line}): check its machine's memory and its OpenLLM.")
