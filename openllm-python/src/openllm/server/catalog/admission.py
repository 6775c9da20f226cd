"""Which requests may run, and which models load and leave, within one budget of memory.

It only decides. It has no clock and does no work, so that a test can drive it through any order of events.
"""

import math
from collections.abc import Iterable
from typing import Generic, Literal, Protocol, TypeVar

import attrs


class Candidate(Protocol):
    @property
    def memory(self) -> int: ...

    @property
    def keep_alive(self) -> float: ...


M = TypeVar("M", bound=Candidate)


@attrs.define(eq=False)
class Ticket(Generic[M]):
    """One request's claim on a model."""

    model: M
    since: float
    keep_alive: float | None = None
    """If it is set, it replaces the model's until that leaves."""


@attrs.define(eq=False)
class Resident(Generic[M]):
    """A model that holds its share of the budget."""

    model: M
    keep_alive: float
    """A negative one never ends."""
    phase: Literal["loading", "arrived", "loaded", "unloading"] = "loading"
    running: set[Ticket[M]] = attrs.Factory(set)
    last_used: float = 0.0
    is_stopped: bool = False
    is_claimed: bool = False
    """Whether its room is promised to another model."""

    @property
    def is_idle(self) -> bool:
        return self.phase == "loaded" and not self.running

    @property
    def is_leaving(self) -> bool:
        return self.phase == "unloading" or self.is_stopped or self.is_claimed

    @property
    def expiry(self) -> float:
        return self.last_used + self.keep_alive if self.keep_alive >= 0 else math.inf


@attrs.define
class Plan(Generic[M]):
    admitted: list[Ticket[M]] = attrs.Factory(list)
    loads: list[M] = attrs.Factory(list)
    unloads: dict[M, str] = attrs.Factory(dict)
    """Each with its reason, as a clause."""
    next_time: float = math.inf
    """When to plan again if nothing happens."""


class Admission(Generic[M]):
    """Tell it of each event, then ask for a `plan` and carry that out. No model may be larger than the budget."""

    def __init__(self, budget: float, max_wait: float) -> None:
        self.budget = budget
        self.max_wait = max_wait
        self.residents: dict[M, Resident[M]] = {}
        """In the order in which they came."""
        self.waiting: dict[Ticket[M], None] = {}
        """The oldest first."""

    def ask(self, ticket: Ticket[M]) -> None:
        self.waiting[ticket] = None

    def leave(self, ticket: Ticket[M], now: float) -> None:
        """The request has ended, whether it was admitted or not."""
        self.waiting.pop(ticket, None)
        if (resident := self.residents.get(ticket.model)) and ticket in resident.running:
            resident.running.remove(ticket)
            resident.last_used = now

    def loaded(self, model: M, now: float) -> None:
        resident = self.residents.setdefault(model, Resident(model, model.keep_alive))
        resident.phase, resident.last_used = "arrived", now

    def failed(self, model: M) -> list[Ticket[M]]:
        """It did not load. Return the requests that waited for it."""
        del self.residents[model]
        tickets = self.waiting_for(model)
        for ticket in tickets:
            del self.waiting[ticket]
        return tickets

    def unloaded(self, model: M) -> None:
        del self.residents[model]

    def stop(self, model: M) -> None:
        """Have it finish its requests and leave. Later ones load it again."""
        if resident := self.residents.get(model):
            resident.is_stopped = True

    def waiting_for(self, model: M) -> list[Ticket[M]]:
        return [ticket for ticket in self.waiting if ticket.model is model]

    def plan(self, now: float) -> Plan[M]:
        plan = Plan[M]()
        wanted = {ticket.model for ticket in self.waiting}
        for resident in self.residents.values():
            resident.is_claimed = False
            if resident.phase == "arrived":  # Whoever wants its room, or no load might ever serve a request.
                resident.phase = "loaded"
                self._admit(resident, plan)
            if resident.is_idle and resident.is_stopped:
                _unload(resident, "it was stopped", plan)
            elif resident.is_idle and resident.expiry <= now and resident.model not in wanted:
                _unload(resident, "its keep-alive ended", plan)
        self._serve_in_order(now, plan)
        expiries = [resident.expiry for resident in self.residents.values() if resident.is_idle]
        bounds = [ticket.since + self.max_wait for ticket in self.waiting]
        plan.next_time = min((time for time in (*expiries, *bounds) if time > now), default=math.inf)
        return plan

    def _serve_in_order(self, now: float, plan: Plan[M]) -> None:
        """The model that has been wanted longest chooses first. A later one gets only what that can spare."""
        spare = self.budget - sum(model.memory for model in self.residents)
        oldest: dict[M, float] = {}
        for ticket in self.waiting:
            oldest.setdefault(ticket.model, ticket.since)
        is_blocked = False
        for model, since in oldest.items():
            is_overdue = now >= since + self.max_wait
            if resident := self.residents.get(model):
                if resident.phase == "loaded" and not resident.is_leaving:
                    self._admit(resident, plan)
            elif is_blocked:
                continue
            elif model.memory <= spare:
                spare -= model.memory
                self.residents[model] = Resident(model, model.keep_alive)
                plan.loads.append(model)
            elif victims := self._victims(model.memory - spare, may_be_busy=is_overdue):
                spare = min(spare, spare + _memory_of(victims) - model.memory)
                for victim in victims:
                    victim.is_claimed = True
                    if victim.is_idle:
                        _unload(victim, "another model needs the room", plan)
            else:
                is_blocked = is_overdue

    def _victims(self, shortfall: float, *, may_be_busy: bool) -> list[Resident[M]]:
        """Those that leave anyway, then the idle by their last use, then the busy that have had the longest stay."""
        free = [resident for resident in self.residents.values() if not resident.is_claimed]
        going = [resident for resident in free if resident.phase == "unloading"]
        idle = sorted((each for each in free if each.is_idle), key=lambda each: (each.keep_alive < 0, each.last_used))
        busy = sorted((each for each in free if each not in going + idle), key=lambda each: not each.is_stopped)
        victims = going + idle + (busy if may_be_busy else [])
        if _memory_of(victims) < shortfall:
            return []
        for victim in victims[::-1]:
            if _memory_of(victims) - victim.model.memory >= shortfall:
                victims.remove(victim)
        return victims

    def _admit(self, resident: Resident[M], plan: Plan[M]) -> None:
        for ticket in self.waiting_for(resident.model):
            del self.waiting[ticket]
            resident.running.add(ticket)
            plan.admitted.append(ticket)
            if ticket.keep_alive is not None:
                resident.keep_alive = ticket.keep_alive


def _unload(resident: Resident[M], reason: str, plan: Plan[M]) -> None:
    resident.phase = "unloading"
    plan.unloads[resident.model] = reason


def _memory_of(residents: Iterable[Resident[M]]) -> int:
    return sum(resident.model.memory for resident in residents)
