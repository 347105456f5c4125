"""What a simulation is to do, the faults that it can have, and the enrolment of its devices."""

import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from edgefleet_agent.hello import make_hello
from edgefleet_agent.link import enrolment
from edgefleet_agent.state.identity import identity_record
from edgefleet_common.durable import make_folder
from edgefleet_common.errors import InputError
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_ota.leaving import SIMULATED
from edgefleet_ota.messages import Hello
from edgefleet_targets.capabilities import Capabilities, Hardware
from edgefleet_targets.profiles import find_target, known_targets
from edgefleet_targets.runtimes import RuntimeInfo

FAULT_KINDS = ("slow", "errors", "collapse", "crash", "silence", "wrong-answers")


@dataclass(frozen=True)
class Fault:
    kind: str
    version: str
    target: str | None = None

    def applies_to(self, version: str, target: str) -> bool:
        return self.version == version and self.target in (None, target)


def parse_fault(text: str) -> Fault:
    match = re.fullmatch(r"([^@]+)@([^/]+)(?:/(.+))?", text.strip())
    if match is None or match[1].lower() not in FAULT_KINDS:
        raise InputError(
            f"{text!r} is not a fault. Write KIND@VERSION, with one of {', '.join(FAULT_KINDS)}."
        )
    return Fault(match[1].lower(), match[2], match[3])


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
class DeviceGroup:
    """The devices of one process."""

    scenario: Scenario
    state: Path
    batch: str
    numbers: range
    temporary: bool = False  # They leave the fleet at the end.

    def folder(self, number: int) -> Path:
        return self.state / str(number)

    def enrol(self, number: int) -> tuple[Path, Hello]:
        """Enrol a device, unless an earlier run has. Returns its folder and a nameless hello."""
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
    """A hello with just what the target needs, and the runtime of the `cpu` target."""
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
    runtimes[target.cpu_runtime] = RuntimeInfo("simulated", {"cpu": every})
    runtimes[target.runtime] = RuntimeInfo("simulated", {"cpu": every, target.processor: every})
    return make_hello("", {}, Capabilities(hardware, runtimes))
