"""The alert rules: before promtool, and against what a real server serves."""

import re
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.files import DEPLOY
from tests.support.checkout import PROJECT
from tests.support.processes import call
from tests.support.waiting import eventually

FILE, CASES = DEPLOY / "prometheus/alerts.yml", Path(__file__).with_name("alert_cases.yml")
RULES = [rule for group in yaml.safe_load(FILE.read_text())["groups"] for rule in group["rules"]]
ADDED_BY_PROMETHEUS = {"job", "instance"}


def test_promtool_passes(tool):
    call([tool("promtool"), "check", "rules", "--lint-fatal", FILE])
    call([tool("promtool"), "check", "config", "--syntax-only", FILE.with_name("prometheus.yml")])
    call([tool("promtool"), "test", "rules", CASES])


def test_every_rule_is_seen_to_fire_and_to_keep_quiet_and_is_in_the_manual():
    seen = {
        (case["alertname"], "exp_alerts" in case)
        for story in yaml.safe_load(CASES.read_text())["tests"]
        for case in story["alert_rule_test"]
    }
    assert seen == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}
    named = re.findall(r"`(Edgefleet\w+)`", (PROJECT / "docs/shipping.md").read_text())
    assert set(named) == {rule["alert"] for rule in RULES}


@pytest.mark.slow
def test_the_server_serves_every_series_and_label_that_a_rule_names(site):
    agent = site.add()
    site.deploy("1")
    agent.serves()
    agent.restart()  # Which closes its window of telemetry.
    site.publish("2", fault="swapped")
    assert site.roll_out("2")["state"] == "halted"
    eventually(lambda: "edgefleet_recent_requests" in {it.name for it in _samples(site)})

    samples = _samples(site)
    for rule in RULES:
        labels = set(ADDED_BY_PROMETHEUS)
        for name, matchers in re.findall(r"(edgefleet_\w+)(?:\{(.*?)\})?", rule["expr"]):
            served = [it.labels for it in samples if it.name == name]
            assert served, name
            labels |= set(served[0])
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert set(values.split("|")) <= {it.get(label) for it in served}, (name, label)
        grouped = " ".join(re.findall(r"(?:by|on) \((.*?)\)", rule["expr"]))
        shown = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert {*re.findall(r"\w+", grouped), *shown} <= labels, rule["alert"]


def _samples(site):
    text = httpx.get(f"{site.client.url}/metrics", trust_env=False, timeout=60).text
    return [it for family in text_string_to_metric_families(text) for it in family.samples]
