import msgspec

from edgefleet_ota.telemetry import Metrics, bucket_of
from edgefleet_server.monitoring import overload
from tests.support.reports import tell


def _report(site, model, queue_seconds=0, age=0, **outcomes):
    answered = outcomes.setdefault("answered", 70)
    stages = {"queue": {bucket_of(1000 * queue_seconds): answered}}
    metrics = Metrics(model, "1", "cpu", "r", "cpu", 30, answered, 0, {}, 0, stages)
    tell(site, "one", msgspec.structs.replace(metrics, outcomes=outcomes), age=age)
    return {
        it["subject"]: it["message"] for it in site.client.alerts() if it["code"] == "overloaded"
    }


def test_the_alert_follows_each_models_overload(site):
    site.enrol("one")
    site.skew = 86_400
    assert _report(site, "birds", answered=1000, busy=6, bad_input=900, queue_seconds=3) == {}
    assert _report(site, "birds", busy=330, age=7200) == {}
    assert _report(site, "birds", busy=330) == {
        "birds": "birds is overloaded. Of 400 requests in one report, 330 found the queue full."
    }
    assert "70 waited over 5 s" in _report(site, "cars", queue_seconds=17.7)["cars"]

    site.skew += overload.CALM_SECONDS - 60
    assert "9 gave up waiting" in _report(site, "cars", abandoned=9)["cars"]
    assert set(_report(site, "birds")) == {"birds", "cars"}
    site.skew += 180
    assert set(_report(site, "birds")) == {"cars"}
