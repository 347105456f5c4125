"""The agent's figures in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.responses import Response

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.routes import DeviceView
from edgefleet_ota.telemetry import Outcome, Vitals, bucket_of, count_errors, milliseconds_of

_BOUNDS_MS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)
_ARTIFACT = ("model", "version", "target")
_VITALS = {
    "cpu": ("cpu_ratio", "How busy the whole device is"),
    "agent_cores": ("cores", "Cores that the agent and its workers use"),
    "memory_free_bytes": ("memory_free_bytes", "Memory available"),
    "disk_free_bytes": ("disk_free_bytes", "Room for the state folder"),
    "gpu": ("gpu_ratio", "How busy the GPU is"),
    "watts": ("power_watts", "Mean power"),
    "joules_per_inference": ("inference_energy_joules", "The board's energy for each request"),
}


def exposition(device: DeviceView, admission: Admission) -> Response:
    class Figures(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _traffic(device)
            yield from _tokens(device)
            yield from _models(device, admission)
            yield from _vitals(device.monitor.vitals) if device.monitor.vitals else ()

    (registry := CollectorRegistry()).register(Figures())
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _traffic(device: DeviceView) -> Iterator[Metric]:
    requests = CounterMetricFamily("edgefleet_agent_requests", "Requests", labels=_ARTIFACT)
    errors = CounterMetricFamily(
        "edgefleet_agent_errors", "Sound requests that got no answer", labels=_ARTIFACT
    )
    outcomes = CounterMetricFamily(
        "edgefleet_agent_outcomes", "Requests by what they got", labels=(*_ARTIFACT, "outcome")
    )
    failures = CounterMetricFamily(
        "edgefleet_agent_model_failures", "Failed runs, covered or not", labels=_ARTIFACT
    )
    latency = HistogramMetricFamily(
        "edgefleet_agent_latency_seconds", "Latency", labels=(*_ARTIFACT, "stage")
    )
    for name, dispatcher in device.dispatchers.all.items():
        for installed, tally in dispatcher.totals().items():
            labels = [name, installed.version, installed.target]
            requests.add_metric(labels, tally.outcomes.total())
            errors.add_metric(labels, count_errors(tally.outcomes))
            failures.add_metric(labels, tally.failed_runs)
            for outcome in Outcome:
                outcomes.add_metric([*labels, outcome.value], tally.outcomes[outcome.value])
            stages = {
                "total": tally.latency,
                "queue": tally.queue,
                "prepare": tally.prepare,
                "model": tally.model,
            }
            stages |= {"first_token": tally.tokens.first_token} if tally.tokens.endings else {}
            for stage, counts in stages.items():
                buckets: list[tuple[str, float]] = [
                    (str(ms / 1000), sum(n for at, n in counts.items() if at <= bucket_of(ms)))
                    for ms in _BOUNDS_MS
                ]
                seconds = sum(milliseconds_of(at) * n for at, n in counts.items()) / 1000
                seconds += tally.batch_seconds if stage == "model" else 0
                latency.add_metric([*labels, stage], [*buckets, ("+Inf", counts.total())], seconds)
    yield from (requests, errors, outcomes, failures, latency)


def _tokens(device: DeviceView) -> Iterator[Metric]:
    tokens = CounterMetricFamily("edgefleet_agent_tokens", "Tokens", labels=(*_ARTIFACT, "kind"))
    endings = CounterMetricFamily(
        "edgefleet_agent_endings", "Answers by how they ended", labels=(*_ARTIFACT, "ending")
    )
    for name, dispatcher in device.dispatchers.all.items():
        for installed, tally in dispatcher.totals().items():
            labels, seen = [name, installed.version, installed.target], tally.tokens
            # Callers read this too, and the cached tokens would tell one how another's began.
            kinds = {"prompt": seen.prompt, "written": seen.written}
            for kind, count in kinds.items() if seen.endings else ():
                tokens.add_metric([*labels, kind], count)
            for ending, count in seen.endings.items():
                endings.add_metric([*labels, ending], count)
    yield from (it for it in (tokens, endings) if it.samples)


def _models(device: DeviceView, admission: Admission) -> Iterator[Metric]:
    where = (*_ARTIFACT, "runtime", "processor")
    memory = GaugeMetricFamily(
        "edgefleet_agent_worker_memory_bytes", "Resident memory", labels=where
    )
    waiting = GaugeMetricFamily("edgefleet_agent_waiting", "Requests in hand", labels=["model"])
    refused = CounterMetricFamily("edgefleet_agent_busy", "Requests turned away", labels=["model"])
    for name, dispatcher in device.dispatchers.all.items():
        waiting.add_metric([name], admission.in_flight[name])
        refused.add_metric([name], admission.refused[name])
        if running := dispatcher.active:
            installed, execution = running.installed, running.worker.loaded.execution
            labels = [
                name,
                installed.version,
                installed.target,
                execution.runtime,
                execution.processor,
            ]
            memory.add_metric(labels, running.worker.memory_bytes())
    yield from (memory, waiting, refused)


def _vitals(vitals: Vitals) -> Iterator[Metric]:
    for field, (name, meaning) in _VITALS.items():
        if (value := getattr(vitals, field)) is not None:
            yield GaugeMetricFamily(f"edgefleet_agent_{name}", meaning, value)
    heat = GaugeMetricFamily(
        "edgefleet_agent_temperature_celsius", "Temperature", labels=["sensor"]
    )
    for sensor, celsius in vitals.celsius.items():
        heat.add_metric([sensor], celsius)
    yield heat
