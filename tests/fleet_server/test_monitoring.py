import csv
import io
import subprocess
from importlib.resources import files

import pytest
from msgspec.structs import replace
from sqlmodel import select

from edgefleet_common.listen import listen
from edgefleet_ota.telemetry import Feedback, Generated, bucket_of
from edgefleet_server.devices import inventory
from edgefleet_server.monitoring import device_alerts
from edgefleet_server.store.tables.telemetry import Rollup
from tests.support.clocks import pass_time
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL
from tests.support.reports import metrics, tell, vitals
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

DAY = 86_400


def test_percentiles_come_from_merged_histograms(site):
    for name, milliseconds, requests in (("fast", 10, 900), ("slow", 200, 100)):
        site.enrol(name, {"kind": name})
        tell(site, name, metrics(milliseconds, requests))
    site.client.save_group("quick", {"kind": "fast"})
    for scope, p50, p95 in (
        ({}, 10, 200),
        ({"group": "quick"}, 10, 10),
        ({"select": {"name": "slow"}}, 200, 200),
    ):
        (row,) = site.client.traffic(**scope)
        assert (row["p50_ms"], row["p95_ms"]) == pytest.approx((p50, p95), 0.05)


@pytest.mark.slow
def test_old_telemetry_is_rolled_up_and_then_forgotten(site):
    def rows():
        site.server.housekeeping.tidy()
        with site.server.fleet.read() as work:
            return [it.stats.requests for it in work.db.exec(select(Rollup))]

    site.enrol("one")
    pass_time(site, DAY)
    for minute in range(150):
        tell(site, "one", metrics(10, 2), age=minute * 60)
    assert len(rows()) >= 149
    for seconds, most in ((DAY, 4), (7 * DAY, 2)):
        pass_time(site, seconds)
        assert (len(rows()) <= most, sum(rows())) == (True, 300)
    pass_time(site, 394 * DAY)
    assert rows() == []


def test_the_report_prices_a_generators_tokens(site):
    site.enrol("one")
    written = Generated(
        9000, 1000, 4200, 80, {bucket_of(250): 200}, {"finished": 150, "context": 50}
    )
    tell(site, "one", replace(metrics(100, 200), generated=written), vitals(watts=21))
    (row,) = site.client.report(per_kwh=3.6)
    assert (row["tokens_per_second"], row["cut_off_share"], row["tokens"]) == (50, 0.25, 4200)
    assert (row["joules_per_1000_tokens"], row["cost_per_1000_tokens"]) == pytest.approx(
        (500, 5e-4)
    )


@pytest.mark.slow
def test_the_report_prices_what_was_measured(site):
    site.add(labels={"region": "eu"}, launch=ThreadWorker, heartbeat_seconds=9999)
    site.deploy("1")
    tell(site, "one", metrics(100, 200), vitals(watts=18), Feedback(MODEL, "1", "cpu", 10, 9))
    tell(site, "one", metrics(1, 0, target="=1+1"))
    terms = {"per_kwh": 0.4, "per_device_hour": {"cpu": 0.036}, "approved": {"region": ["eu"]}}
    _, row = site.client.report(**terms)
    assert (row["joules_per_1000"], row["field_accuracy"], row["approved_share"]) == (9000, 90, 0)
    assert (row["cost_per_1000"], row["per_second"], row["utilisation"]) == pytest.approx(
        (0.001 + 0.005, 10, 0.2), 0.05
    )
    site.client.change_device("one", labels={"region": "eu"})
    assert site.client.report(**terms)[1]["approved_share"] == 1

    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    table = list(csv.DictReader(io.StringIO(call(OPERATOR, "report", "--csv", env=login).stdout)))
    assert [(it["target"], it["cost_per_1000"]) for it in table] == [("'=1+1", ""), ("cpu", "")]
    assert "9,000" in call(OPERATOR, "report", env=login).stdout


def test_alerts_come_and_go_with_their_cause(site):
    agent = site.add(heartbeat_seconds=9999)
    tell(site, "one", vitals(celsius={"cpu": 91}, disk_free_bytes=10**6))
    assert sorted(site.alerts()) == ["hot", "low_disk"]
    site.client.acknowledge_alert(
        next(it["id"] for it in site.client.alerts() if it["code"] == "hot")
    )
    tell(site, "one", vitals(celsius={"cpu": 92}), age=1)
    assert site.alerts() == []
    agent.stop()
    eventually(lambda: not site.client.device("one")["online"])
    pass_time(site, 2 * 3600)
    eventually(lambda: site.alerts() == ["offline"])
    agent.start()
    eventually(lambda: site.alerts() == [])


def test_a_site_that_goes_dark_is_noticed_a_few_devices_at_a_time(site, monkeypatch):
    monkeypatch.setattr(device_alerts, "DEVICES_AT_ONCE", 2)
    for name in "abcde":
        site.enrol(name)
    with site.server.fleet.write() as work:
        for device in inventory.load(work, inventory.select_ids(work, {})):
            device.last_seen = work.now - 2 * 3600
    pass_time(site, 150)  # For devices to come back after the start, and too little for upkeep.
    next(device_alerts.watch_connections(site.server.fleet))
    assert site.alerts() == ["offline"] * 2
    pass_time(site, 3600)
    eventually(lambda: site.alerts() == ["offline"] * 5)


@pytest.mark.slow
def test_a_real_collector_receives_metrics_and_traces(site, tmp_path, request):
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        http, grpc = (f"127.0.0.1:{it.getsockname()[1]}" for it in (one, other))
    options = [
        "--exporter=blackhole",
        "--debug-log=traces",
        "--debug-log=metrics",
        "--debug-log-verbosity=detailed",
    ]
    options += [f"--otlp-http-endpoint={http}", f"--otlp-grpc-endpoint={grpc}"]
    with (log := tmp_path / "collector").open("w") as output:
        collector = subprocess.Popen(
            [files("rotel") / "rotel-agent", "start", *options], stdout=output, stderr=output
        )
    request.addfinalizer(lambda: (collector.kill(), collector.wait()))
    site.stop()
    site.start(otlp_endpoint=f"http://{http}")
    site.add(launch=ThreadWorker)
    site.deploy("1")
    site.stop()
    for word in (
        "POST /api/v1/rollouts",
        "rollout decision",
        "edgefleet_serving",
        "http.server.request.duration",
    ):
        eventually(lambda word=word: word in log.read_text(), 10)
