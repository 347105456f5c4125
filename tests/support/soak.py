"""Long ordeals for a real agent process. The tests run them briefly, and `make bench` in full."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field

from edgefleet_agent.state.journal import state_record
from tests.support.processes import Traffic
from tests.support.releases import MODEL
from tests.support.waiting import eventually

NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}


@dataclass
class Kills:
    killed_in: Counter = field(default_factory=Counter)  # By the phase that the disk held.
    updates: int = 0
    wrong: list = field(default_factory=list)


def kill_during_updates(site, agent, kills, seed):
    chance, outcome = random.Random(seed), Kills()
    agent.start()
    site.deploy("0", ballast=1_000_000)
    site.client.change_device("one", bytes_per_second=2_000_000)

    def recorded():
        return state_record(agent.folder).load().models[MODEL]

    while outcome.killed_in.total() < kills:
        old, new = str(outcome.updates), str(outcome.updates + 1)
        site.publish(new, ballast=1_000_000, seed=chance.randrange(3))
        rollout = site.start_rollout(new, limits={"trial_seconds": 0.3, "trial_requests": 0})
        eventually(lambda new=new: recorded().order.version == new)
        while recorded().phase.value != "steady" and outcome.killed_in.total() < kills:
            # Start-up is no part of an update, so count from when the agent is back at work.
            eventually(lambda: "connected" in agent.log)
            time.sleep(chance.uniform(0, 1.5))
            agent.kill()
            outcome.killed_in[recorded().phase.value] += 1
            if (version := agent.start().serves()) not in (old, new):
                outcome.wrong.append(f"{version} served between {old} and {new}")
        if (ended := site.wait(rollout))["state"] != "completed" or agent.serves() != new:
            outcome.wrong.append(ended)
        outcome.updates += 1
    return outcome


@dataclass
class Usage:
    processes: int
    threads: int
    open_files: int
    memory_bytes: int
    disk_bytes: int


@dataclass
class Switches:
    answers: Counter
    failures: list
    early: Usage
    late: Usage


def switch_under_load(site, agent, switches):
    agent.start()
    site.deploy("a", NO_TRIAL, ballast=200_000)
    site.publish("b", ballast=200_000, seed=1)
    usages = []
    with Traffic(agent.serves) as traffic:
        for count in range(1, switches + 1):
            assert site.roll_out("ab"[count % 2], limits=NO_TRIAL)["state"] == "completed"
            if count in (4, switches):
                usages.append(_usage(agent))
    return Switches(traffic.answers, traffic.failures, *usages)


def _usage(agent):
    eventually(lambda: len(agent.family()) == 2)
    family = agent.family()
    return Usage(
        len(family),
        sum(process.num_threads() for process in family),
        sum(process.num_fds() for process in family),
        sum(process.memory_info().rss for process in family),
        sum(path.stat().st_size for path in agent.folder.glob("models/**/*") if path.is_file()),
    )
