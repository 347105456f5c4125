"""A simulated worker process. It loads no model, and makes up plausible answers."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from edgefleet.simulator.scenario import Fault
from edgefleet_agent.serving.wire import (
    Answer,
    BeginComparison,
    Contract,
    Load,
    Loaded,
    Payload,
    Probe,
    Question,
    Refusal,
)
from edgefleet_agent.serving.worker import (
    NOBODY,
    Caller,
    CrashedError,
    FailedError,
    WorkerGoneError,
)
from edgefleet_common.errors import ModelError
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.manifest import manifest_path, parse_manifest
from edgefleet_targets.pipeline_spec import Execution
from edgefleet_targets.tasks import Prediction, Signals

CLASSES = 8
CONTRACT = Contract(b"{}", "simulated", "pictures", (), None)
SLOWDOWN, ERROR_RATE, REQUESTS_BEFORE_A_CRASH = 2, 0.05, 30


class Site:
    """What one device is like, whichever release it runs."""

    def __init__(self, name: str, faults: Sequence[Fault]) -> None:
        self.chance, self._faults = random.Random(name), faults
        self.milliseconds = 20 * self.chance.lognormvariate(0, 0.3)
        self.mix = [self.chance.gammavariate(1, 1) for _ in range(CLASSES)]

    def faults_of(self, version: str, target: str) -> set[str]:
        return {fault.kind for fault in self._faults if fault.applies_to(version, target)}

    def launch(self, load: Load, _seconds: float, _check: Callable[[], None]) -> "SimulatedWorker":
        manifest = parse_manifest((Path(load.release) / manifest_path(load.target)).read_bytes())
        faults = self.faults_of(manifest.version, load.target)
        if "wrong-answers" in faults:
            raise WrongAnswersError("The known answers differ. This fault is simulated.")
        return SimulatedWorker(self, faults, 60 * 10**6 + manifest.model_bytes)


class SimulatedWorker:
    killed_by_input = False

    def __init__(self, site: Site, faults: set[str], memory: int) -> None:
        self._site, self._faults, self._memory = site, faults, memory
        self._milliseconds = site.milliseconds * (SLOWDOWN if "slow" in faults else 1)
        self._death: str | None = None
        self._asked = 0
        self.loaded = Loaded(
            Execution("simulated", "1", "cpu", stand_in=True), self._milliseconds, CONTRACT
        )

    def ask(
        self, question: Question, data: Payload, seconds: float, caller: Caller = NOBODY
    ) -> tuple[Answer, memoryview]:
        chance, self._asked = self._site.chance, self._asked + 1
        if self._death:
            raise WorkerGoneError
        if isinstance(question, BeginComparison | Probe):
            return Answer(0, 0), memoryview(b"")
        if "crash" in self._faults and self._asked > REQUESTS_BEFORE_A_CRASH:
            self._death = "The worker died. This fault is simulated."
            raise CrashedError(self._death)
        if "errors" in self._faults and chance.random() < ERROR_RATE:
            said = "The model failed. This fault is simulated."
            raise FailedError(Refusal(ModelError.code, said, said))
        time.sleep((milliseconds := self._milliseconds * chance.lognormvariate(0, 0.1)) / 1000)
        right = chance.choices(range(CLASSES), self._site.mix)[0]
        index = 0 if "collapse" in self._faults else right
        best = Prediction(index, str(index), round(chance.betavariate(8, 2), 3))
        agreement = float(index == right and chance.random() < 0.99)
        answer = Answer(0, milliseconds, Signals((index, best.score)), agreement=agreement)
        return answer, memoryview(msgspec.json.encode([best]))

    def death(self) -> str | None:
        return self._death

    def memory_bytes(self) -> int:
        return 0 if self._death else self._memory

    def promote(self) -> None:
        """There is no process to shield from the out-of-memory killer."""

    def abort(self) -> None:
        self.stop()

    def stop(self) -> None:
        self._death = self._death or "It was stopped."
