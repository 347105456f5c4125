"""Records on a disk that has no room left, and in a folder that others can open."""

from contextlib import suppress

import pytest

from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.decisions.installed_agents import (
    BASE,
    InstalledAgents,
    reverted,
)
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_agent.state import record
from edgefleet_agent.state.journal import state_record
from edgefleet_ota.messages import Installed, Problem
from tests.support.shortages import fill, no_more_files
from tests.support.workers import ThreadWorker


def test_going_back_from_an_agent_is_recorded_on_a_full_disk(small_disk):
    agents = InstalledAgents(current=Installed("2", "linux", "a" * 64))
    agents_record(small_disk).save(agents)
    fill(small_disk)
    agents_record(small_disk).save(reverted(agents, Problem("crashed", "x" * 600)))
    assert agents_record(small_disk).load().current == BASE


def test_a_record_without_reserved_room_gets_it_at_a_start(small_disk):
    state_record(small_disk).save(State())
    for path in small_disk.glob("state.*"):
        path.write_bytes(path.read_bytes().rstrip())
    state_record(small_disk).load(repair=True)
    fill(small_disk)
    state_record(small_disk).save(grown := State(broker="b" * 20_000))
    assert state_record(small_disk).load() == grown

    with pytest.raises(OSError, match="No space"):
        state_record(small_disk).save(State(broker="b" * 40_000))
    assert state_record(small_disk).load() == grown


@pytest.mark.parametrize("second_copy", ["sound", "damaged"])
@pytest.mark.parametrize("cut_write", [0, 1, 2])
def test_a_power_cut_in_a_write_on_a_full_disk(small_disk, monkeypatch, second_copy, cut_write):
    state_record(small_disk).save(State(serial=(1, 1)))
    if second_copy == "damaged":
        record.overwrite_durably(small_disk / "state.copy", b"decayed")
    fill(small_disk)
    real, writes = record.overwrite_durably, iter(range(9))

    def tear(path, data):
        if next(writes) == cut_write:
            real(path, data[:40] + bytes(40))
            raise KeyboardInterrupt
        real(path, data)

    monkeypatch.setattr(record, "overwrite_durably", tear)
    with suppress(KeyboardInterrupt):
        state_record(small_disk).save(State(serial=(1, 2)))
    first_was_written = cut_write > (second_copy == "damaged")
    assert state_record(small_disk).load().serial == (1, 1 + first_was_written)


def test_too_many_open_files_is_not_taken_for_a_lost_record(tmp_path):
    state_record(tmp_path).save(State(serial=(1, 1)))
    with no_more_files(), pytest.raises(OSError, match="Too many open files"):
        state_record(tmp_path).load(repair=True)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.slow
def test_a_folder_that_was_open_to_others_gives_nothing_away(site, is_shared):
    (folder := site.enrol("one").folder).chmod(0o755)
    if is_shared:
        (folder / "notes.txt").touch()
    site.agent_on(folder).start(launch=ThreadWorker)
    site.deploy("1")
    modes = {it.name: it.stat().st_mode & 0o077 for it in folder.iterdir()}
    assert {"models", "telemetry.db", "state.json"} <= modes.keys()
    assert [name for name, mode in modes.items() if mode] == ["notes.txt"] * is_shared
    assert folder.stat().st_mode & 0o777 == (0o755 if is_shared else 0o700)
