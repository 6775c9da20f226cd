"""A server's pins, for replicas on machines that cannot see its folder."""

import os
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from openllm.store.pins import FOLDER_VARIABLE, PinFolder


class _Keeper:
    def __init__(self, folder: Path) -> None:
        self._pins = PinFolder(folder)

    def get(self, key: str) -> str | None:
        return self._pins.get(key)

    def setdefault(self, key: str, identity: str) -> str:
        return self._pins.setdefault(key, identity)


class ClusterPins:
    """Made in the front. An actor on its machine reads and writes the folder, and ends with it."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        keeper = ray.remote(_Keeper).options(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=here)
        self._keeper = keeper.remote(Path(os.environ[FOLDER_VARIABLE]))

    def get(self, key: str) -> str | None:
        identity: str | None = ray.get(self._keeper.get.remote(key))
        return identity

    def setdefault(self, key: str, identity: str) -> str:
        return str(ray.get(self._keeper.setdefault.remote(key, identity)))
