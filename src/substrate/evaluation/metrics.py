"""Prometheus metrics, counted from the traces as they pass."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from substrate.core.traces import Trace
from substrate.store.store import Store

_BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 120.0)


class _Counts(Collector):
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self._name, self._meaning, self._labels = f"substrate_{name}", meaning, labels
        self.counts = defaultdict[tuple[str, ...], int](int)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, count in self.counts.items():
            family.add_metric(labels, count)
        yield family


class _Seconds(Collector):
    """A histogram for each model."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = f"substrate_{name}_seconds", meaning
        self._buckets = defaultdict[str, list[float]](lambda: [0] * (len(_BUCKETS_S) + 2))  # then +Inf, and the sum

    def observe(self, model: str, ms: float | None) -> None:
        buckets, seconds = self._buckets[model], (ms or 0) / 1000
        buckets[bisect.bisect_left(_BUCKETS_S, seconds)] += 1
        buckets[-1] += seconds

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["model"])
        bounds = [*map(str, _BUCKETS_S), "+Inf"]
        for model, (*counts, total) in self._buckets.items():
            family.add_metric([model], list(zip(bounds, itertools.accumulate(counts), strict=True)), total)
        yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> _Counts:
            registry.register(counts := _Counts(name, meaning, *labels))
            return counts

        def seconds(name: str, meaning: str) -> _Seconds:
            registry.register(histogram := _Seconds(name, meaning))
            return histogram

        self._requests = counter("requests", "Inference requests, by how they ended.", "model", "outcome")
        self._overloads = counter("overloads", "Refusals for want of capacity, which more nodes could cure.", "model")
        self._budgets = counter("budgets", "Requests with a budget, by whether it was kept.", "model", "on_time")
        self._tokens = counter("tokens", "Tokens of answered requests.", "model", "direction")
        self._latency = seconds("latency", "From arrival to the end of an answer.")
        self._first_token = seconds("first_token", "From arrival to an answer's first token.")
        self._queue = seconds("queue", "What an answered request waited for other work.")
        self.fallback_reports = Counter(
            "substrate_fallback_reports", "Callers' reports that they fell back, repeats included.", registry=registry
        )

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"substrate_{name}", meaning, registry=self._registry).set_function(read)

    def watch_each(self, name: str, meaning: str, label: str, read: Callable[[], Mapping[str, float]]) -> None:
        """A series for each key of what `read` returns. It is a counter if its name ends in _total."""

        class Watched(Collector):
            def collect(self) -> Iterator[Metric]:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"substrate_{name}", meaning, labels=[label])
                for key, value in read().items():
                    family.add_metric([key], value)
                yield family

        self._registry.register(Watched())

    def watch_stores(self, *stores: Store) -> None:
        pending = {kind: each for store in stores for kind, each in store.pending.items()}
        self.watch_each(
            "write_failures_total", "Commits that failed.", "file", lambda: {x.path.stem: x.failures for x in stores}
        )
        self.watch_each(
            "records_waiting", "Records not yet stored.", "kind", lambda: {k: x.waiting for k, x in pending.items()}
        )
        self.watch_each(
            "records_lost_total", "Records never stored.", "kind", lambda: {k: x.lost for k, x in pending.items()}
        )

    def count(self, trace: Trace) -> None:
        """In plain numbers, since prometheus_client's own counters would cost more than storing the trace does."""
        model = (trace.model or "") if trace.version else ""  # or callers' typing errors would each make a series
        self._requests.counts[model, trace.outcome] += 1
        if trace.error in ("budget_unmeetable", "overloaded"):
            self._overloads.counts[model,] += 1
        if trace.on_time is not None:  # both series, so that a share of none can be computed
            self._budgets.counts[model, "true"] += trace.on_time
            self._budgets.counts[model, "false"] += not trace.on_time
        if trace.outcome == "answered":
            self._tokens.counts[model, "input"] += trace.input_tokens
            self._tokens.counts[model, "output"] += trace.output_tokens
            self._latency.observe(model, trace.latency_ms)
            self._first_token.observe(model, trace.first_token_ms)
            self._queue.observe(model, trace.queue_ms)

    def render(self) -> tuple[bytes, str]:
        return generate_latest(self._registry), CONTENT_TYPE_LATEST
