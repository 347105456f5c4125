"""`edgefleet simulate --light` as a process, and what a database holds of what it sent."""

import json
from collections import Counter

from sqlalchemy import func, select

from edgefleet_server.store.tables.telemetry import DeviceEvent, Received, Rollup
from tests.support.processes import OPERATOR, Daemon
from tests.support.waiting import eventually


class Simulation(Daemon):
    def __init__(self, folder, token, devices):
        options = ["--light", "--devices", devices, "--state", folder, "--json"]
        super().__init__([*OPERATOR, "simulate", token, *options], f"{folder}.log")
        self.folder, self.sent = folder, Counter()

    def begin(self, *options, seconds=120):
        self.start(*options, wait=False)
        eventually(lambda: self.process.poll() is not None or "running" in self.log, seconds)
        assert self.process.poll() is None, self.log
        return self

    def end(self):
        """What it has sent in all its runs, in the form of `stored`."""
        self.process.terminate()
        assert self.process.wait(600) == 0, self.log
        assert "Traceback" not in self.log, self.log
        told = json.loads(self.log[self.log.index("{") :])
        self.sent.update({name: told[name] for name in ("reports", "requests", "events")})
        return dict(self.sent)


def stored(connection):
    """Reports are remembered one by one for an hour, so this serves for no longer."""
    rollups = connection.scalars(select(Rollup.stats).execution_options(yield_per=1000))
    return {
        "requests": sum(it.requests for it in rollups),
        "reports": connection.scalar(select(func.count()).select_from(Received)),
        "events": connection.scalar(select(func.count()).select_from(DeviceEvent)),
    }
