"""The real launcher, over agents of a few lines."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.decisions.installed_agents import BASE, InstalledAgents
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import Base, LaunchOptions, Switch
from edgefleet_agent.selfupdate.launcher import MODULE
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_agent.state.journal import state_record
from edgefleet_ota.assignment import Limits, Order
from edgefleet_ota.messages import Installed
from tests.support.agents import write_wheel

ONE, TWO = (Installed(it, BASE.target, it * 64) for it in "12")
PRELUDE = """
import json, os, signal, socket, time
options = json.loads(os.environ["EDGEFLEET_LAUNCH"])
link = socket.socket(fileno=options["link"])
def say(kind): link.send(json.dumps({"type": kind}).encode())
def finish(agents):
    print(json.dumps(agents), flush=True)
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)
"""
SOUND = "finish(options['roster'])"
PROVES = "say('alive'); say('from the future'); say('proven'); finish(json.loads(link.recv(9999)))"


@pytest.fixture
def launch(tmp_path):
    """Gives the agents that the last agent was told."""
    folder, base = tmp_path / "state", Base(sys.executable, (), "")

    def run(second, limits=None, before=lambda: None):
        for release, code in ((ONE, SOUND), (TWO, second)):
            files, names = {"renamed.py": PRELUDE + code}, {"run": "renamed", "rehearse": "other"}
            wheel = write_wheel(tmp_path, "edgefleet", release.version, files, entry_points=names)
            (folder / "models/edgefleet-agent" / release.manifest).mkdir(parents=True)
            Environment(folder, release, base).build([wheel])
        state_record(folder).save(State(serial=(1, 5)))
        records.back_up(folder)
        before()
        options = LaunchOptions(
            config=Config(state=str(folder)),
            base=base,
            agents=InstalledAgents(current=ONE)
            if limits
            else InstalledAgents(current=TWO, previous=ONE),
            lock=os.open(folder, os.O_RDONLY),
            listeners=(),
            trial=limits and Switch(TWO, Order(4, "2", limits=limits), ()),
        )
        done = subprocess.run(
            [sys.executable, "-m", MODULE],
            env=os.environ | options.as_variable(),
            pass_fds=options.descriptors,
            stdout=subprocess.PIPE,
            check=True,
        )
        os.close(options.lock)
        return msgspec.convert(json.loads(done.stdout), InstalledAgents)

    run.folder = folder
    return run


def test_a_release_that_proves_itself_is_recorded(launch):
    agents = launch(PROVES, Limits())
    assert (agents.held, agents_record(launch.folder).load()) == ((TWO, ONE, BASE), agents)


@pytest.mark.parametrize(
    ("code", "limits", "words"),
    [
        ("os._exit(0)", Limits(), "2 times. It exited with status 0."),
        ("time.sleep(600)", Limits(load_seconds=1), "did not start within"),
        ("say('alive'); os.kill(os.getpid(), 9)", None, "3 times. It died of signal 9."),
    ],
)
@pytest.mark.slow
def test_one_that_crashes_or_hangs_is_left(launch, code, limits, words):
    agents = launch(code, limits)
    (rollback,) = agents.rollbacks
    assert (agents.current, rollback.version, rollback.attempt) == (ONE, "2", limits and 4)
    assert words in rollback.problem.message


def test_records_that_a_trial_made_unreadable_are_put_back(launch):
    record = state_record(launch.folder)
    agents = launch(PROVES, Limits(), lambda: record.save(State(format=2)))
    assert (agents.current, agents.rollbacks[0].problem.code) == (ONE, "unreadable_state")
    assert record.load().serial == (1, 5)


def test_a_damaged_release_is_left_even_if_the_disk_takes_no_write(launch):
    def damage():
        next(launch.folder.glob(f"models/*/{TWO.manifest}/**/renamed.*.pyc")).write_bytes(b"")
        (launch.folder / ".roster.json.draft").mkdir()

    agents = launch(SOUND, before=damage)
    assert (agents.current, agents.rollbacks[0].problem.code) == (ONE, "damaged")
    assert agents_record(launch.folder).load() is None
