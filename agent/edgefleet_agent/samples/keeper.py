"""A device's samples, put together from the parts in this package."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgefleet_agent.samples.collector import Collector
from edgefleet_agent.samples.inspector import Inspector
from edgefleet_agent.samples.releases import Releases
from edgefleet_agent.samples.store import SampleStore
from edgefleet_agent.settings import LiveSettings
from edgefleet_agent.sharing import Limits
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.slots import Slots
from edgefleet_ota.messages import MAX_MODELS, CaptureStatus


class Samples:
    def __init__(
        self,
        folder: Path,
        settings: LiveSettings,
        keystore: Keystore,
        journal: Journal,
        slots: Slots,
        events: Events,
    ) -> None:
        self._settings, self._keystore = settings, keystore
        self.store = SampleStore(folder, partial(events.report, "samples_lost"), keystore.vault)
        self.inspector, self.releases = Inspector(), Releases(slots)
        self.collector = Collector(
            self.store,
            self.inspector,
            self.releases,
            lambda: {} if journal.state.retired else settings.now.capture,
            self.limits_for,
        )
        self._sending_problems: dict[str, str | None] = {}

    @property
    def may_leave(self) -> bool:
        """Whether pictures, sound and text may leave. No server can change that."""
        configured = self._settings.local.share_inputs
        return self._keystore.identity.share_inputs if configured is None else configured

    def limits_for(self, camera: str | None) -> Limits | None:
        """What to hide in a camera's pictures, or a caller's. None if nothing may leave."""
        return self._settings.local.sharing.for_camera(camera) if self.may_leave else None

    @property
    def may_blur(self) -> bool:
        """Whether a sample that waits may need a model before it leaves."""
        return any(
            self._settings.local.sharing.blur or (about.limits and about.limits.blur)
            for model in self.store.totals()
            for name, _ in self.store.waiting(model)
            if (about := self.store.about(model, name))
        )

    def has_waiting(self, model: str) -> bool:
        return bool((status := self.collector.statuses().get(model)) and status.waiting)

    def set_sending_problem(self, model: str, problem: str | None) -> None:
        self._sending_problems[model] = problem and problem[:200]

    def statuses(self) -> dict[str, CaptureStatus]:
        return {
            model: replace(it, problem=self._sending_problems.get(model))
            if it.waiting and not it.problem
            else it
            for model, it in list(self.collector.statuses().items())[:MAX_MODELS]
        }
