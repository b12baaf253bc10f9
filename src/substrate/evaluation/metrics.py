"""Prometheus metrics, counted from the traces as they pass."""

import functools
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from substrate.core.traces import Trace
from substrate.store.store import Store

_BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_AT_ONCE = 32


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._uncounted: list[Trace] = []
        self._series = functools.cache(lambda metric, *labels: metric.labels(*labels))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"substrate_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"substrate_{name}_seconds", meaning, ["model"], buckets=_BUCKETS_S, registry=registry)

        self._requests = counter("requests", "Inference requests, by how they ended.", "model", "outcome")
        self._overloads = counter("overloads", "Refusals for want of capacity, which more nodes could cure.", "model")
        self._budgets = counter("budgets", "Requests with a budget, by whether it was kept.", "model", "on_time")
        self._tokens = counter("tokens", "Tokens of answered requests.", "model", "direction")
        self._latency = seconds("latency", "From arrival to the end of an answer.")
        self._first_token = seconds("first_token", "From arrival to an answer's first token.")
        self._queue = seconds("queue", "What an answered request waited for other work.")
        self.fallback_reports = counter("fallback_reports", "Callers' reports that they fell back, repeats included.")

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
        """Many are counted together, which takes a fraction of the time, since their code is then in the cache."""
        self._uncounted.append(trace)
        if len(self._uncounted) >= _AT_ONCE:
            self._count_all()

    def _count_all(self) -> None:
        while self._uncounted:
            self._count(self._uncounted.pop())

    def _count(self, trace: Trace) -> None:
        model = trace.model if trace.version else ""  # or callers' typing errors would each make a series
        self._series(self._requests, model, trace.outcome).inc()
        if trace.error in ("budget_unmeetable", "overloaded"):
            self._series(self._overloads, model).inc()
        if trace.on_time is not None:  # both series, so that a share of none can be computed
            self._series(self._budgets, model, "true").inc(trace.on_time)
            self._series(self._budgets, model, "false").inc(not trace.on_time)
        if trace.outcome == "answered":
            self._series(self._tokens, model, "input").inc(trace.input_tokens)
            self._series(self._tokens, model, "output").inc(trace.output_tokens)
            times = {
                self._latency: trace.latency_ms,
                self._first_token: trace.first_token_ms,
                self._queue: trace.queue_ms,
            }
            for histogram, ms in times.items():
                self._series(histogram, model).observe((ms or 0) / 1000)

    def render(self) -> tuple[bytes, str]:
        self._count_all()
        return generate_latest(self._registry), CONTENT_TYPE_LATEST
