"""One site goes dark. Its samples mend the model, and show where each new release is better."""

import json
import re
from itertools import count

import numpy as np
import pytest

import edgefleet
from edgefleet.cli.main import app
from edgefleet_agent.serving.wire import File
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of
from edgefleet_server.domain.drift import SETTLED, WINDOW
from edgefleet_server.monitoring import series
from tests.builder.models import write_spec
from tests.support.marks import slow
from tests.support.refitting import MobileNet, Tiny, fit
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

NAME, FIRST = "watch", range(80)  # The pictures that the first release learns from.
AT_ONCE = ("--soak", "0s", "--min-samples", "0", "--wait")


class Project:
    def __init__(self, net, site, folder, capsys):
        self.net, self.site, self.folder, self._capsys = net, site, folder, capsys
        self.first = [net.picture(it) for it in FIRST]
        for number, (data, label) in enumerate(self.first):
            (place := folder / "first" / label).mkdir(parents=True, exist_ok=True)
            (place / f"{number}.jpg").write_bytes(data)
        (folder / "labels.txt").write_text("\n".join(net.labels))

    def run(self, *arguments, status=0):
        self._capsys.readouterr()
        assert (app([*map(str, arguments), "--json"], standalone_mode=False) or 0) == status
        return json.loads(self._capsys.readouterr().out)

    def spec(self, version, pictures, **data):
        net = self.net
        features = np.array([net.features(it) for it, _ in pictures])
        classes = [net.labels.index(it) for _, it in pictures]
        net.write(self.folder / net.source, *fit(features, classes, len(net.labels), net.decay))
        facts = {"name": NAME, "version": version, "source": net.source, "task": "classification"}
        spec = self.folder / "model.toml"
        return write_spec(spec, **facts, labels="labels.txt", input=net.input, data=data)

    def deploy(self, version, pictures, **data):
        return self.run("deploy", self.spec(version, pictures, **data), *AT_ONCE)

    def train_split(self, *filters):
        self.run("sample", "export", NAME, "--out", out := self.folder / "export", *filters)
        return [(it.read_bytes(), it.parent.name) for it in sorted(out.glob("train/*/*"))]


@pytest.fixture
def project(request, site, tmp_path, monkeypatch, capsys):
    net = Tiny() if request.param == "tiny" else MobileNet(request.getfixturevalue("test_data"))
    monkeypatch.setenv("EDGEFLEET_URL", site.client.url)
    monkeypatch.setenv("EDGEFLEET_TOKEN", site.token)
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("edgefleet_builder.artifact.measure", lambda request: None)
    (folder := tmp_path / "project").mkdir()
    return Project(net, site, folder, capsys)


def _ask(agent, data):
    return agent.device.dispatchers.get(NAME).ask(File(), data).installed.version


def _sites(comparison):
    return {it["site"]: it for it in comparison["sites"]}


def _go_dark(project, agent):
    client, turns = project.site.client, count()

    def show(*, dark):
        for _ in range(60):
            _ask(agent, project.net.picture(FIRST[next(turns) % 60], dark)[0])

    def summarised():
        with project.site.server.fleet.read() as work:
            return sum(it.summarised for it in series.by_target(work, 0, NAME, "1").values())

    eventually(lambda: show(dark=False) or summarised() >= SETTLED + WINDOW)
    assert "drift" not in project.site.alerts()
    eventually(lambda: show(dark=True) or "drift" in project.site.alerts())
    (alert,) = (it for it in client.alerts() if it["code"] == "drift")
    assert (alert["device"], "darker" in alert["message"]) == ("north", True)


def _capture_and_label(project, agents):
    client, net, truths = project.site.client, project.net, {}
    project.run("capture", "start", NAME, "--rule", "random=1", "--limit", 1000, "--wait")
    for name, agent in agents.items():
        for number in net.seen[name]:
            data, label = net.picture(number, name == "north")
            truths[digest_of(data)] = label
            _ask(agent, data)
    for samples in (it.device.samples for it in agents.values()):
        # Near-duplicates are dropped, so no count is known. Capture has the lowest priority.
        eventually(lambda it=samples: not it.collector._waiting.items, 600)
        with samples.collector._working:
            assert samples.statuses()[NAME].kept > 0
        eventually(lambda it=samples: not it.statuses()[NAME].waiting, 600)
    rows = [f"{it['id']},{truths[it['sha256']]}\n" for it in client.samples(NAME)]
    (table := project.folder / "labels.csv").write_text("".join(["id,label\n", *rows]))
    assert project.run("sample", "import", NAME, table)["labelled"] == len(rows)


@pytest.mark.parametrize(
    ("project", "is_whole"),
    [("tiny", False), slow("tiny", True), slow("mobilenet", True)],
    indirect=["project"],
)
def test_a_dark_site_is_mended_and_a_site_that_would_lose_is_held(
    project, is_whole, site, tmp_path
):
    quick = {"launch": ThreadWorker, "heartbeat_seconds": 0.2, "share_inputs": True}
    agents = {it: site.add(it, {"site": it}, "cpu", **quick) for it in ("north", "south")}
    client, net = site.client, project.net

    def serving():
        return [_ask(it, project.first[0][0]) for it in agents.values()]

    project.deploy("1", project.first, calibration="first")
    if is_whole:
        _go_dark(project, agents["north"])
    _capture_and_label(project, agents)
    project.run("capture", "stop", NAME, "--wait")

    # A careless refit: on the night alone, or with the day's labels mixed up.
    night = project.train_split("--site", "north")
    mixed_up = [(data, net.labels[net.labels.index(it) - 1]) for data, it in project.first]
    careless = night + mixed_up * net.needs_wrong_labels
    second = project.spec("2", careless, calibration="fleet:", evaluation="fleet:")
    held = project.run("deploy", second, *AT_ONCE, status=3)
    assert (held["state"], [*held["held"]], serving()) == ("completed", ["south"], ["2", "1"])
    sites = _sites(project.run("release", "compare", f"{NAME}:1", f"{NAME}:2"))
    assert (sites["north"]["verdict"], sites["south"]["verdict"]) == ("better", "worse")
    assert sum(it["better"] - it["worse"] for it in sites.values()) > 0
    made = project.run("release", "export", f"{NAME}:2", "-o", tmp_path / "bundle", status=3)
    assert (made["devices"], made["held"]) == (1, 1)
    lost = project.run("sample", "list", NAME, *sites["south"]["lost"])
    assert {(it["site"], it["split"] == "train") for it in lost} == {("south", False)}

    # Its spec names no sample from the field, and they are used all the same.
    mended = project.deploy("3", project.train_split() + project.first, calibration="first")
    assert (mended["state"], mended["held"], serving()) == ("completed", {}, ["3", "3"])
    sites = _sites(project.run("release", "compare", f"{NAME}:1", f"{NAME}:3"))
    assert sites["north"]["interval"][0] > 0
    assert sites["south"]["verdict"] != "worse"
    held_out = [it for it in client.samples(NAME, site="north") if it["split"] != "train"]
    assert sites["north"]["samples"] == len(held_out)
    if is_whole:
        _check_pin_and_erasure(project, careless, held_out[0], tmp_path / "cache")


def _check_pin_and_erasure(project, pictures, sample, cache):
    release = project.folder / "releases" / f"{NAME}-2"
    used = json.loads((release / "report.json").read_text())["data"]["evaluation"]
    assert re.fullmatch(r"fleet:before=\d+,sha256=" + used["sha256"][:16], used["source"])
    assert json.loads((release / "cpu/manifest.json").read_text())["data"]["evaluation"] == used
    assert not [*release.rglob("answers.json")]
    spec = project.spec("2", pictures, evaluation=used["source"])
    again = edgefleet.build(spec, ["cpu"], project.folder / "again")
    assert again.data["evaluation"].sha256 == used["sha256"]

    assert len([*cache.rglob(f"{sample['sha256']}*")]) == 1
    project.site.client.delete_samples(NAME, [sample["id"]])
    with pytest.raises(InputError, match="changed since they were pinned"):
        edgefleet.build(spec, ["cpu"], project.folder / "again")
    assert not [*cache.rglob(f"{sample['sha256']}*")]
