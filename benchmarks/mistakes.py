"""`python -m benchmarks.mistakes [FAMILY [WORD...]]`: where releases are stopped.

Each goes over a good release by `edgefleet deploy`, to a real agent under traffic, once with
labelled data and once without. Only the clock is shortened: the soak and the heartbeat. One that
`deploy` refuses without labels is then published by hand and given to `edgefleet rollout start`,
which runs no model. Each WORD picks the lines that hold it, such as Honest.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import mistake_cases
from tests.builder.models import write_spec
from tests.support.processes import OPERATOR, AgentProcess, Traffic
from tests.support.site import Site

FAMILIES = (
    "resnet",
    "resnet_int8",
    "yolox",
    "nanodet",
    "detr",
    "sentiment",
    "digits",
    "power",
    "faults",
    "poses",
    "oriented",
    "deeplab",
    "instances",
    "smol",
    "whisper",
)
CLOCK = ("--soak", "5s", "--wait", "--timeout", "10m")
GOOD = "1"


class Trial:
    """One model, on a server and an agent of its own."""

    def __init__(self, family, folder, site, agent, *, labelled):
        self._family, self._folder, self._site, self._agent = family, folder, site, agent
        self._labelled, self._versions = labelled, map(str, itertools.count(1))
        self.name = f"{family.name}-{'labelled' if labelled else 'plain'}"
        self._bodies, self._flowing = itertools.cycle(family.traffic), False
        self._env = os.environ | {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}

    def install_the_good_one(self):
        spec, _ = self._spec({})
        done = self._run("deploy", spec, "--soak", "0s", "--min-samples", "0", "--wait")
        if done.returncode:
            sys.exit(done.stderr)
        return self._score(GOOD)

    def attempt(self, change):
        """Where it was stopped, why, its score, and how many requests it answered."""
        spec, version = self._spec(change)
        where, why, answered = self._under_traffic(version, "deploy", spec)
        result = {"stopped": where, "why": why, "score": self._score(version), "answered": answered}
        if where == "comparison" and not self._labelled:
            self._site.client.publish(self._release(version))
            command = ("rollout", "start", f"{self.name}:{version}")
            where, why, answered = self._under_traffic(version, *command)
            result["by_hand"] = {"stopped": where, "why": why, "answered": answered}
        return result

    def _under_traffic(self, version, *command):
        client = self._site.client

        def ask():
            # Until there is a rollout, requests would only take the builder's processor.
            if not self._flowing:
                time.sleep(0.5)
                self._flowing = any(it["state"] == "running" for it in client.rollouts())
            reply = self._agent.post(next(self._bodies), self.name)
            return reply.json()["version"]

        self._flowing = False
        with Traffic(ask, threads=1) as traffic:
            done = self._run(*command, *CLOCK, "--json")
        if traffic.failures:
            sys.exit(f"A request failed: {traffic.failures[0]!r}")
        where, why = self._outcome(done, command[0])
        return where, why, traffic.answers[version]

    def _outcome(self, done, command):
        ended = json.loads(done.stdout or "{}")
        if "state" not in ended:
            said = ended.get("error", {}).get("message") or done.stderr.strip().splitlines()[-1]
            if "has not finished" in said:
                return "time limit", said
            if "may not replace" not in said:
                return "build", said
            return "comparison" if command == "deploy" else "server", said
        if ended["state"] == "completed":
            self._site.steer(ended, "rollback")
            return None, ""
        failed = {it["gate"] for it in ended["gates"] if it["outcome"] == "fail"}
        return "device" if "installs" in failed else "gates", ended["reason"]

    def _spec(self, change):
        family, version, change = self._family, next(self._versions), dict(change)
        data = change.pop("labelled", family.labelled)
        plain = change.pop("unlabelled", family.unlabelled)
        table = {"name": self.name, "version": version, "data": {}} | family.spec
        for key, value in change.items():
            table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
        table["data"] = table["data"] | {"evaluation": data if self._labelled else plain}
        return write_spec(self._folder / f"{self.name}-{version}.toml", **table), version

    def _release(self, version):
        return self._folder / "releases" / f"{self.name}-{version}"

    def _score(self, version):
        report = self._release(version) / "report.json"
        if not (self._labelled and report.exists()):
            return None
        return json.loads(report.read_bytes())["artifacts"][0]["score"]

    def _run(self, *arguments):
        command = [*OPERATOR, *map(str, arguments)]
        return subprocess.run(
            command, env=self._env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )


def measure(name, folder, words):
    family = getattr(mistake_cases, name)(folder)
    with closing(Site(folder)) as site:
        agent = AgentProcess(site.enrol("one").folder).start("--stand-in", family.target)
        try:
            site.await_online("one")
            trials = [Trial(family, folder, site, agent, labelled=it) for it in (True, False)]
            scores = [trial.install_the_good_one() for trial in trials]
            print(f"\n{name}, for {family.target}. The good release scores {scores[0]:.1f}.")
            for kind, changes in (("Mistake", family.mistakes), ("Honest", family.honest)):
                for what, change in changes.items():
                    for trial in trials if any(it in f"{kind}: {what}" for it in words) else ():
                        _print(f"{kind}: {what} ({trial.name})", trial.attempt(change))
        finally:
            agent.stop()


def _print(subject, result):
    score = "" if result.get("score") is None else f", scoring {result['score']:.1f}"
    where = f"stopped by the {result['stopped']}" if result["stopped"] else "completed"
    print(f"{subject}{score}: {where}, after {result['answered']} answers.", flush=True)
    if result["why"]:
        print(f"      {result['why']}", flush=True)
    if "by_hand" in result:
        _print("    By `rollout start`", result["by_hand"])


def main(name=None, *words):
    for it in [name] if name else FAMILIES:
        with tempfile.TemporaryDirectory(prefix="edgefleet-mistakes-") as folder:
            measure(it, Path(folder), words or [""])


if __name__ == "__main__":
    main(*sys.argv[1:])
