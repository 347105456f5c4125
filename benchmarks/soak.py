"""A real agent, killed at 200 seeded moments of updates, then switched 50 times under load."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.processes import AgentProcess
from tests.support.site import Site
from tests.support.soak import kill_during_updates, switch_under_load

KILLS, SWITCHES, SEED = 200, 50, 2


def ordeal(run, *arguments):
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        agent = AgentProcess(site.enrol("one").folder)
        try:
            return run(site, agent, *arguments)
        finally:
            agent.kill()


def main():
    kills = ordeal(kill_during_updates, KILLS, SEED)
    print(f"{KILLS} kills in {kills.updates} updates, by phase: {dict(kills.killed_in)}")
    print(f"  Restarts that served wrongly, or updates that did not finish: {kills.wrong or 0}")
    switches = ordeal(switch_under_load, SWITCHES)
    print(
        f"{SWITCHES} switches: {switches.answers.total()} answers, {len(switches.failures)} failed"
    )
    print(f"  After 4: {switches.early}\n  After {SWITCHES}: {switches.late}")
    sys.exit(bool(kills.wrong or switches.failures))


if __name__ == "__main__":
    main()
