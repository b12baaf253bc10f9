"""Sends each trace to an OpenTelemetry collector, as a span under its caller's `traceparent`."""

import dataclasses
import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from substrate.core.errors import SetupError
from substrate.core.traces import Trace


class Spans:
    def __init__(self, node: str) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol and protocol != "http/protobuf":
            raise SetupError(f"the OTLP protocol is set to {protocol}; spans are sent as http/protobuf only")
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "substrate", "service.instance.id": node}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("substrate")

    def send(self, trace: Trace, traceparent: str | None) -> None:
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
        values = {f"substrate.{field.name}": getattr(trace, field.name) for field in dataclasses.fields(trace)}
        values |= {
            "gen_ai.request.model": trace.model,
            "gen_ai.usage.input_tokens": trace.input_tokens,
            "gen_ai.usage.output_tokens": trace.output_tokens,
        }
        attributes = {name: value for name, value in values.items() if value is not None}
        started_ns = int(trace.time * 1e9)
        span = self._tracer.start_span(str(trace.kind), parent, SpanKind.SERVER, attributes, start_time=started_ns)
        if trace.outcome in ("refused", "missed", "failed"):
            span.set_status(StatusCode.ERROR, trace.error)
        span.end(started_ns + int((trace.latency_ms or 0) * 1e6))

    def close(self) -> None:
        self._provider.shutdown()
