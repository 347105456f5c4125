"""Sends the fleet's gauges and the API's traces to an OTLP receiver, if the operator names one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from edgefleet_server.fleet import Fleet
from edgefleet_server.monitoring.gauges import GAUGES, Figure, figures


@contextmanager
def exporting(fleet: Fleet, endpoint: str) -> Iterator[dict[str, Any]]:
    """Exports until the block ends, and yields FastAPI's `telemetry` settings.

    The OTEL_* variables set headers and periods.
    """
    resource, base = Resource.create({"service.name": "edgefleet"}), endpoint.rstrip("/")
    traces = TracerProvider(resource=resource)
    traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{base}/v1/traces")))
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{base}/v1/metrics"))
    metrics = MeterProvider([reader], resource)

    @lru_cache(maxsize=1)  # All the gauges of one export share a reading.
    def reading(_second: int) -> list[Figure]:
        with fleet.read() as work:
            return list(figures(work))

    def observe(name: str, _options: object) -> list[Observation]:
        return [
            Observation(value, dict(zip(GAUGES[name][1], labels, strict=True)))
            for gauge, labels, value in reading(int(time.monotonic()))
            if gauge == name
        ]

    meter = metrics.get_meter("edgefleet")
    for name, (meaning, _) in GAUGES.items():
        meter.create_observable_gauge(name, [partial(observe, name)], description=meaning)
    fleet.tracer = traces.get_tracer("edgefleet")
    try:
        yield {"tracer_provider": traces, "meter_provider": metrics, "logs": False}
    finally:
        metrics.shutdown()
        traces.shutdown()
