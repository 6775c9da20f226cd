"""Start a Ray cluster that keeps to this machine, or join one that runs.

Ray reads its variables when it is first imported, so that waits until they are set.
"""

import contextlib
import logging
import os
import secrets
import site
from collections.abc import Iterator
from pathlib import Path

from openllm.environment import variables_set
from openllm.usage_reports import NO_USAGE_REPORTS
from openllm_core.exceptions import OpenLLMException, ValidationError

_VARIABLES = {
    **NO_USAGE_REPORTS,
    "RAY_COLOR_PREFIX": "0",  # It would colour a log that goes to a file.
    # Ask the replicas for their load at each request. A call to all of them, as for /metrics, keeps wrong figures
    # fresh in the router's cache, and requests then queue at one replica while another idles.
    "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "0",
    # Whatever its name says, this holds on Linux too. Without it Ray finds its address by aiming a socket at a public
    # DNS server, and listens on every interface. On a cluster that runs, it takes the address of the local node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def start_cluster(folder: Path, num_cpus: int, *, debug: bool = False) -> None:
    """On loopback, behind a token that only this process and its children know. All its files go in `folder`."""
    os.environ.update(_VARIABLES, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    # Even with the dashboard and usage reports off, Ray asks three clouds' metadata services where it runs, unless
    # this file is in its home. So it gets a home of its own, and the replicas are given back the user's.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    for_ray_alone = {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "PROMETHEUS_MULTIPROC_DIR": None,
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    with variables_set(for_ray_alone), _blaming_ray():
        ray.init(
            address="local",
            num_cpus=num_cpus,
            num_gpus=0,  # OpenLLM hands them out, as it does to workers.
            resources={"TPU": 0},  # Ray would ask Google's metadata service about any that it found.
            include_dashboard=False,
            logging_level=_log_level(debug),
            _temp_dir=str(folder),
        )


def join_cluster(address: str, *, debug: bool = False) -> None:
    os.environ.update(_VARIABLES)
    import ray

    try:
        ray.init(address=address, logging_level=_log_level(debug))
    except (ConnectionError, RuntimeError) as error:
        cure = "run this on one of its machines, with its version of Ray and its RAY_AUTH_MODE and token"
        message = f"Cannot join the Ray cluster at {address} ({_cause(error)}): {cure}."
        raise ValidationError(message, param="ray_address") from error


@contextlib.contextmanager
def _blaming_ray() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"Ray did not start ({_cause(error)}): if the machine is busy, try again. --debug keeps Ray's logs."
        raise OpenLLMException(message) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).split())[:300]


def _log_level(debug: bool) -> int:
    return logging.INFO if debug else logging.ERROR
