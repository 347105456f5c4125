"""The figures of a real agent and its server, against the callers' own tally."""

import csv
import io
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlmodel import select

from edgefleet_agent.api.admission import MAX_WAITING
from edgefleet_ota.telemetry import milliseconds_of
from edgefleet_server.domain.stats import merged
from edgefleet_server.store.tables.telemetry import Rollup
from tests.support.callers import Callers, reported
from tests.support.processes import OPERATOR, call
from tests.support.releases import BLACK, MODEL, picture
from tests.support.waiting import eventually


def _outcomes(text, name):
    found = Counter()
    for family in text_string_to_metric_families(text):
        for it in family.samples:
            if it.name == name:
                found[it.labels["model"], it.labels["outcome"]] += it.value
    return +found


def test_each_request_counts_once_by_its_outcome_and_is_timed_from_its_arrival(site, agent_process):
    agent, callers = agent_process.start(), Callers(agent_process)
    site.deploy("1", fault="nan")
    large = picture("red", (1500, 1500))
    with ThreadPoolExecutor(MAX_WAITING + 36) as pool:
        list(pool.map(callers.ask, [large] * 200))
    assert callers.got[MODEL, "busy"] > 0

    assert [callers.ask(it)[0] for it in (b"no picture", b"", BLACK)] == [
        "bad_input",
        "bad_input",
        "failed",
    ]
    assert callers.ask(query="?format=what")[0] == "bad_input"
    (worker,) = agent.workers()
    worker.suspend()
    with ThreadPoolExecutor() as pool:
        retried = pool.submit(callers.ask)
        eventually(
            lambda: 'waiting{model="colours"} 1' in agent.http.get(f"{agent.url}/metrics").text
        )
        assert callers.ask(patience=0.3)[0] == "abandoned"
        worker.kill()
        assert retried.result()[0] == "answered"

    eventually(lambda: reported(site) == callers.got)
    (row,), unanswered = site.client.report(), callers.got[MODEL, "busy"] + 2
    assert (row["requests"], row["errors"], row["model_failures"]) == (206, unanswered, 2)
    assert row["p50_ms"] == pytest.approx(1000 * statistics.median(callers.waits), 0.25)

    (shown,) = site.client.device("one")["traffic"]
    assert (shown["requests"], shown["errors"], shown["bad_input"]) == (206, unanswered, 3)

    own = agent.http.get(f"{agent.url}/metrics").text
    assert _outcomes(own, "edgefleet_agent_outcomes_total") == callers.got
    token = {"Authorization": f"Bearer {site.token}"}
    fleets = httpx.get(f"{site.client.url}/metrics", headers=token, trust_env=False).text
    assert _outcomes(fleets, "edgefleet_recent_outcomes") == callers.got
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    (line,) = csv.DictReader(io.StringIO(call(OPERATOR, "report", "--csv", env=login).stdout))
    assert [line[it] for it in ("requests", "bad_input", "abandoned")] == ["206", "3", "1"]

    assert "overloaded" in site.alerts()

    # None of it is held against the release, which is still on trial.
    assert site.client.device("one")["models"][MODEL]["problem"] is None


@pytest.mark.slow
def test_a_batch_is_busy_for_all_its_samples(site, agent_process):
    agent = agent_process.start()
    site.deploy("1")
    assert agent.infer(batch=64).status_code == 200
    eventually(lambda: reported(site) == {(MODEL, "answered"): 1})
    with site.server.fleet.read() as work:
        stats = merged(it.stats for it in work.db.exec(select(Rollup)))
    (one_sample,) = map(milliseconds_of, stats.model_latency)
    assert 1000 * stats.busy_seconds == pytest.approx(64 * one_sample, rel=0.1, abs=0.05)


@pytest.mark.slow
def test_a_caller_that_closes_its_connection_reads_the_refusal(serving):
    url = f"{serving[1].url}/v1/models/unknown/predict"
    with pytest.raises(HTTPError, match="404"):
        build_opener(ProxyHandler({})).open(url, bytes(30 * 2**20))
