"""The metrics of the front and of every replica, as one set."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from openllm.server import metrics
from openllm.server.ray.messages import Report

_Key = tuple[str, str, tuple[tuple[str, str], ...]]
"""A sample's family, name and labels."""


class Ledger(Collector):
    """Counts outlive the replica that made them, so that no total ever falls. Gauges are those of the living."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._counts: dict[str, dict[_Key, float]] = {}
        self._living: Sequence[Report] = ()

    def enter(self, report: Report) -> None:
        self._families.update((family.name, family) for family in report.metrics)
        counts = self._counts.setdefault(report.replica, {})
        for key, value in _samples(family for family in report.metrics if family.type != "gauge"):
            counts[key] = max(value, counts.get(key, 0))  # Reports may overtake each other.

    def render(self, living: Sequence[Report]) -> bytes:
        self._living = living
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterable[Metric]:
        own = list(metrics.all_workers().collect())
        gauges = [family for report in self._living for family in report.metrics if family.type == "gauge"]
        totals: dict[_Key, float] = {}
        for samples in (_samples([*own, *gauges]), *(counts.items() for counts in self._counts.values())):
            for key, value in samples:
                totals[key] = totals.get(key, 0) + value
        families = {old.name: Metric(old.name, old.documentation, old.type) for old in (*self._families.values(), *own)}
        for (family, name, labels), total in totals.items():
            families[family].add_sample(name, dict(labels), total)
        return families.values()


def _samples(families: Iterable[Metric]) -> Iterator[tuple[_Key, float]]:
    for family in families:
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # A time, which has no sum.
                yield (family.name, sample.name, tuple(sorted(sample.labels.items()))), sample.value
