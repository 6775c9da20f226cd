"""What passes between the front and a replica."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
from prometheus_client import Metric

from openllm.machine.devices import Placement
from openllm.server.config import ServiceSettings
from openllm.server.ray.shares import Reservation
from openllm.store.pins import ServerPins, join_server
from openllm_core.engine_config import EngineConfig
from openllm_core.schemas import Usage

_FOR_THE_FRONT = ("api_key", "ssl_certfile", "ssl_keyfile", "ray_address", "replicas")
"""Ray stores a replica's arguments, so no key is among them. With no `ray_address`, vLLM keeps to one machine."""


@attrs.frozen(kw_only=True)
class Brief:
    """What a replica is made from. On another machine it must behave as it would here."""

    settings: ServiceSettings
    variables: Mapping[str, str]
    working_folder: Path
    reservation: Reservation
    seats: Mapping[Path, Placement]
    """On our own cluster, the machine's shares, each with the file whose lock claims it."""
    pins: ServerPins | None = None
    """On a cluster that was joined. On our own, the replicas inherit the server's folder of them."""

    @classmethod
    def of(cls, settings: ServiceSettings, reservation: Reservation, seats: Mapping[Path, Placement]) -> Self:
        given = {name: value for name, value in settings.given.items() if name not in _FOR_THE_FRONT}
        if not seats and not reservation.num_gpus:  # Or it would take GPUs that Ray has not given it.
            given |= EngineConfig.checked({"device": "cpu"})
        withheld = {f"OPENLLM_{name.upper()}" for name in _FOR_THE_FRONT}
        return cls(
            settings=ServiceSettings(given),
            variables={name: os.environ[name] for name in _our_variables() - withheld},
            working_folder=Path.cwd(),
            reservation=reservation,
            seats=seats,
        )

    def adopt(self) -> None:
        """Give this process the front's variables, its pins and, if this machine has it, its working folder."""
        for name in _our_variables():
            del os.environ[name]
        os.environ.update(self.variables)
        join_server(self.pins)
        if os.access(self.working_folder, os.X_OK):
            os.chdir(self.working_folder)


@attrs.frozen
class Call:
    """A request that has passed the gate."""

    id: str
    caller: str
    scope: Mapping[str, Any]
    body: bytes


@attrs.frozen
class Report:
    """A replica's metrics since it started."""

    replica: str
    metrics: Sequence[Metric]


@attrs.frozen(kw_only=True)
class Ending:
    """The last of a reply: all of a plain one, or what closes a stream, whose events came before as bytes."""

    status: int
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes
    failure: tuple[int, str, str] | None
    """The arguments of a `Failure`."""
    model: str
    usage: Usage | None
    report: Report


def _our_variables() -> set[str]:
    return {name for name in os.environ if name.startswith("OPENLLM_")}
