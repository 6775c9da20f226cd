"""What each replica gets: of this machine, by OpenLLM's division, or of a running cluster, by Ray's."""

import logging
from collections.abc import Mapping, Sequence

import attrs

from openllm.machine import devices
from openllm.server.config import ServiceSettings
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError

logger = logging.getLogger("openllm.server")


@attrs.frozen
class Reservation:
    """What a replica asks Ray for."""

    num_cpus: int
    num_gpus: int = 0


def replica_range(settings: ServiceSettings) -> tuple[int, int]:
    return settings.server.replicas or (1, 1)


def share_machine(settings: ServiceSettings, machine: devices.Machine) -> list[devices.Placement]:
    """A placement for each replica that there may ever be."""
    engine, (_, most) = settings.engine, replica_range(settings)
    machine = settings.usable(machine)
    num_gpus, num_needed = len(machine.select(engine.device)), _num_gpus_of_replica(engine)
    if not num_gpus and most > len(machine.cores):
        message = f"{most} replicas need a core each and there are {len(machine.cores)}"
        raise ValidationError(f"{message}: ask for fewer, or give --ray-address.", param="replicas")
    if num_gpus and num_needed > 1 and most * num_needed > num_gpus:
        message = f"{most} replicas of {num_needed} GPUs each need {most * num_needed} and there are {num_gpus}"
        raise ValidationError(f"{message}: ask for fewer, or give --ray-address.", param="replicas")
    return devices.assign(machine, device=engine.device, num_workers=most)


def share_cluster(settings: ServiceSettings, nodes: Sequence[Mapping[str, float]]) -> Reservation:
    """`nodes` holds each machine's resources. Unless told, take the most CPUs with which all the replicas fit."""
    engine, (least, most) = settings.engine, replica_range(settings)
    has_gpus = any(node.get("GPU") for node in nodes)
    if engine.device == ("all",) or (has_gpus and not engine.device):
        reservation = Reservation(engine.threads or 1, _num_gpus_of_replica(engine))
    else:
        sizes = range(int(max(node.get("CPU", 0) for node in nodes)), 0, -1)
        fitting = (size for size in sizes if _count_room(nodes, Reservation(size)) >= most)
        reservation = Reservation(engine.threads or next(fitting, 1))
    if (room := _count_room(nodes, reservation)) < least:
        message = "The cluster has room for %d of %d replicas with %d CPUs and %d GPUs each. Waiting for more machines."
        logger.warning(message, room, least, reservation.num_cpus, reservation.num_gpus)
    return reservation


def _num_gpus_of_replica(engine: EngineConfig) -> int:
    return (engine.tensor_parallel_size or 1) * engine.pipeline_parallel_size


def _count_room(nodes: Sequence[Mapping[str, float]], reservation: Reservation) -> int:
    needs = {"CPU": reservation.num_cpus, "GPU": reservation.num_gpus}
    return sum(min(int(node.get(kind, 0) // need) for kind, need in needs.items() if need) for node in nodes)
