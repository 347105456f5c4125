"""A real agent: killed in updates, switched under load, and put through 1,000 mixed faults.

`python -m benchmarks.soak mixed` runs only the last. That needs the right to mount a tmpfs.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.mixed_soak import mixed_faults
from tests.support.processes import AgentProcess
from tests.support.shortages import clock_setter, mounted
from tests.support.site import Site
from tests.support.soak import kill_during_updates, switch_under_load

KILLS, SWITCHES, FAULTS, SEED = 200, 50, 1000, 2


def ordeal(run, *arguments):
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        agent = AgentProcess(site.enrol("one").folder)
        try:
            return run(site, agent, *arguments)
        finally:
            agent.kill()


def updates():
    kills = ordeal(kill_during_updates, KILLS, SEED)
    print(f"{KILLS} kills in {kills.updates} updates, by phase: {dict(kills.killed_in)}")
    print(f"  Restarts that served wrongly, or updates that did not finish: {kills.wrong or 0}")
    switches = ordeal(switch_under_load, SWITCHES)
    print(
        f"{SWITCHES} switches: {switches.answers.total()} answers, {len(switches.failures)} failed"
    )
    print(f"  After 4: {switches.early}\n  After {SWITCHES}: {switches.late}")
    return bool(kills.wrong or switches.failures)


def mixed():
    start = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as name,
        mounted((folder := Path(name)) / "disk") as disk,
        closing(Site(folder)) as site,
    ):
        if disk is None:
            sys.exit("The mixed faults need the right to mount a tmpfs.")
        result = mixed_faults(site, disk, clock_setter(folder), FAULTS, SEED)
    times, minutes = result.recoveries, (time.monotonic() - start) / 60
    print(f"{result.faults.total()} faults in {len(times)} rounds, in {minutes:.1f} minutes")
    print(f"  {dict(result.faults.most_common())}")
    print(f"  {result.requests} requests. The sound ones got {dict(result.sound.most_common())}")
    print(
        f"  Seconds to recover: median {statistics.median(times):.2f}, "
        f"p95 {statistics.quantiles(times, n=20)[-1]:.2f}, longest {max(times):.1f}"
    )
    print(f"  The server's figures equalled the callers' at {result.equal_checks} checks")
    print(f"  Requests that were uncounted when the agent was killed: {result.uncounted}")
    print(f"  Events: {dict(result.events.most_common())}; {result.log_bytes / 1e3:.0f} kB of log")
    print("  Wrong:", *result.wrong or ["nothing"], sep="\n    ")
    return bool(result.wrong)


def main():
    parts = {"updates": updates, "mixed": mixed}
    failed = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(any(failed))


if __name__ == "__main__":
    main()
