"""What is to be played, and the enrolment of its devices."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from edgefleet.simulator.faults import Fault
from edgefleet_agent.device import make_hello
from edgefleet_agent.link import enrolment
from edgefleet_agent.state.identity import identity_record
from edgefleet_common.durable import make_folder
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_ota.leaving import SIMULATED
from edgefleet_ota.messages import Hello
from edgefleet_targets.capabilities import Capabilities, Hardware
from edgefleet_targets.profiles import find_target, known_targets
from edgefleet_targets.runtimes import RuntimeInfo


@dataclass(frozen=True)
class Scenario:
    token: str
    targets: tuple[str, ...]
    labels: dict[str, str]
    faults: tuple[Fault, ...]
    rate: float
    heartbeat_seconds: float
    report_seconds: float
    light: bool


@dataclass(frozen=True)
class Troupe:
    """The devices of one process."""

    scenario: Scenario
    state: Path
    batch: str
    numbers: range
    temporary: bool = False  # They leave the fleet at the end.

    def folder(self, number: int) -> Path:
        return self.state / str(number)

    def enrolled(self, number: int) -> tuple[Path, Hello]:
        """The device's state folder, which an earlier run may have left, and a nameless hello."""
        scenario, folder = self.scenario, self.folder(number)
        names = scenario.targets or ("x86-cpu" if platform.machine() == "x86_64" else "arm-cpu",)
        hello = _hello_of(names[number % len(names)])
        make_folder(folder, 0o700)
        if not (known := identity_record(folder).load()) or not known.device:
            token, name = parse_join_token(scenario.token), f"sim-{self.batch}-{number + 1:04}"
            labels = scenario.labels | SIMULATED
            request = enrolment.begin(folder, token, name, labels, hello.capabilities)
            enrolment.finish(folder, token, enrolment.submit(token, request))
        return folder, hello


@cache
def _hello_of(name: str) -> Hello:
    """Just what the target needs, and the runtime of the `cpu` target beside it."""
    target = find_target(name)
    needs, every = target.needs, ("int8", "fp16", "fp32")
    hardware = Hardware(
        architecture=(needs.architectures or (platform.machine(),))[0],
        cpu_model=f"Simulated {target.name}",
        cpu_features=needs.cpu_features,
        memory_bytes=4 * 2**30,
        accelerators={needs.accelerator: "simulated"} if needs.accelerator else {},
    )
    runtimes = {known_targets()["cpu"].runtime: RuntimeInfo("simulated", {"cpu": every})}
    runtimes[target.runtime] = RuntimeInfo("simulated", {"cpu": every, target.processor: every})
    return make_hello("", {}, Capabilities(hardware, runtimes))
