"""A real agent under traffic, through faults that overlap."""

import pytest

from tests.support import faults
from tests.support.mixed_soak import mixed_faults, soak


def test_a_few_rounds(site, small_disk, wrong_clock):
    rounds = [
        [faults.clock_step, faults.disk_read_only, faults.idle_connections, faults.worker_killed],
        [faults.withdrawal, faults.disk_full, faults.stalled_uploads, faults.agent_paused],
        [faults.broker_restart, faults.bad_input, faults.no_files],
        [faults.overload, faults.worker_paused],
        [faults.callers_leave],
    ]
    result = soak(site, small_disk, wrong_clock, rounds, seed=1)
    assert result.wrong == []
    assert (result.faults.total(), result.equal_checks, result.uncounted) == (14, 1, 0)
    assert result.sound["answered"] > 50


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_thousand_faults(site, small_disk, wrong_clock):
    result = mixed_faults(site, small_disk, wrong_clock, 1000, seed=2)
    assert result.wrong == []
    assert set(result.faults) == {it.__name__ for group in faults.GROUPS for it in group}
    assert result.log_bytes < 10**6
