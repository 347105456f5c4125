"""Takes the inputs that capture rules want, from the threads that answer to the store.

A request only leaves a reference here. All slow work is done on the collector's own thread, which
drops inputs when it falls behind.
"""

import logging
import random
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions.capture import Chooser, open_rules
from edgefleet_agent.samples.files import NotKeptError, as_file
from edgefleet_agent.samples.inspector import Inspector
from edgefleet_agent.samples.releases import Releases
from edgefleet_agent.samples.store import About, Moment, Room, SampleStore, StoreError
from edgefleet_agent.serving.call import Served, sample_id
from edgefleet_agent.serving.wire import shared_memory_of
from edgefleet_agent.sharing import Limits
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import CaptureStatus, Installed
from edgefleet_ota.samples import MAX_INPUT_BYTES, MAX_PREDICTIONS, Answer, OtherAnswer, Sample
from edgefleet_ota.settings.capture import DISAGREE, FLAGGED, Capture, Rule
from edgefleet_targets.chat.spec import CHAT
from edgefleet_targets.speech.spec import SPEECH
from edgefleet_targets.tasks import Prediction

log = logging.getLogger(__name__)

HELD_BYTES, HELD_INPUTS = 16 * 2**20, 1000  # For each of: those that wait, and those held to flag.
COPIED_BYTES = 2**19  # A smaller frame is copied, since each shared one keeps a file open.
CAMERA_SECONDS = 1  # Between the frames of one camera that a rule looks into.
REST = 4  # After an input that is not kept, it rests for this many times as long.
SPARE_BYTES = 200 * 10**6  # Stays free on the disk, with room for two more releases.


class Wanted(NamedTuple):
    served: Served
    rule: str
    other: OtherAnswer | None = None


class _Held:
    """The latest inputs by sample id, within a limit of memory."""

    def __init__(self) -> None:
        self.items: OrderedDict[str, Wanted] = OrderedDict()
        self._bytes = 0

    def add(self, wanted: Wanted) -> None:
        self.pop(name := sample_id(wanted.served.reply.id))
        self.items[name] = wanted
        self._bytes += wanted.served.size
        while len(self.items) > HELD_INPUTS or (self._bytes > HELD_BYTES and len(self.items) > 1):
            self.pop(next(iter(self.items)))

    def pop(self, name: str) -> Wanted | None:
        wanted = self.items.pop(name, None)
        self._bytes -= wanted.served.size if wanted else 0
        return wanted


@dataclass
class _Progress:
    """How one model's capture is going."""

    capture: Capture
    taken: dict[str, int]
    rules: dict[str, Rule]  # Those that want more.
    problem: str | None = None
    installed: Installed | None = None
    choosers: dict[str, Chooser] = field(default_factory=lambda: defaultdict(Chooser))


class Collector:
    def __init__(
        self,
        store: SampleStore,
        inspector: Inspector,
        releases: Releases,
        captures: Callable[[], dict[str, Capture]],
        limits_for: Callable[[str | None], Limits | None],
    ) -> None:
        """`limits_for` a camera's pictures, or a caller's, is None if nothing may leave."""
        self._store, self._inspector, self._releases = store, inspector, releases
        self._captures, self._limits_for = captures, limits_for
        self._lock = threading.Lock()  # Never held for slow work.
        self._working, self._following = threading.Lock(), threading.RLock()
        self._waiting, self._flaggable = _Held(), _Held()
        self._models: dict[str, _Progress] = {}
        self._next_frame: dict[tuple[str, str], float] = defaultdict(float)
        self._totals: dict[str, CaptureStatus] = {}
        self._read_at = -1
        self.wake = threading.Event()
        self.on_kept: Callable[[], None] = lambda: None

    def offer(self, served: Served) -> None:
        """Takes microseconds, and raises nothing."""
        progress = self._models.get(served.model)
        if not progress or not progress.rules or not _can_be_kept(served):
            return
        answer, installed = served.reply.answer, served.reply.installed
        with self._lock:
            if installed != progress.installed:
                progress.installed = installed
                progress.choosers.clear()
            rule = progress.choosers[served.camera].rule_for(
                progress.rules, answer.sureness, random.random(), is_novel=answer.is_novel
            )
            if FLAGGED in progress.rules:
                self._flaggable.add(Wanted(served := _own_copy(served), FLAGGED))
            if rule:
                self._queue(Wanted(served, rule))

    def offer_disagreement(self, served: Served, version: str, predictions: bytes) -> None:
        progress = self._models.get(served.model)
        if progress and DISAGREE in progress.rules and _can_be_kept(served):
            other = OtherAnswer(version, _predictions(predictions))
            with self._lock:
                self._queue(Wanted(served, DISAGREE, other))

    def keep(self, model: str, name: str, truth: Answer | None = None, by: str = "") -> None:
        """Keeps an input that was flagged or labelled. Raises NotKeptError, or StoreError."""
        with self._working:
            self.follow_settings()
            if truth is None:
                is_kept = self._store.about(model, name) is not None
            else:
                is_kept = self._store.label(model, name, truth, by)
            if not is_kept:
                self._keep(self._held(model, name), truth, by)
                with self._lock:
                    self._waiting.pop(name)
            self._count()
        self.on_kept()

    def run_once(self) -> None:
        self.follow_settings()
        while (seconds := self._keep_next()) is not None:
            time.sleep(min(1, seconds))
        self._inspector.stop_if_idle()

    def statuses(self) -> dict[str, CaptureStatus]:
        """From memory, so that no status waits for the disk."""
        statuses = dict(self._totals)
        for model, it in self._models.items():
            total = statuses.get(model, CaptureStatus())
            statuses[model] = replace(total, taken=it.taken, problem=it.problem)
        return statuses

    def wipe(self) -> None:
        with self._working:
            self.follow_settings()
            self._store.wipe()

    def follow_settings(self) -> None:
        """It does not wait for the sample in hand."""
        with self._following:
            models = {}
            for model, capture in self._captures().items():
                progress = self._models.get(model)
                if progress is None or progress.capture != capture:
                    taken = self._store.taken(model, capture.run)
                    progress = _Progress(capture, taken, open_rules(capture, taken))
                models[model] = progress
            with self._lock:
                self._models = models
                for held in (self._waiting, self._flaggable):
                    for name, it in list(held.items.items()):
                        if it.rule not in self._rules(it.served.model):
                            held.pop(name)
            self._count()

    def _rules(self, model: str) -> dict[str, Rule]:
        return progress.rules if (progress := self._models.get(model)) else {}

    def _queue(self, wanted: Wanted) -> None:
        camera, now = wanted.served.camera, time.monotonic()
        if not camera or now >= self._next_frame[camera, wanted.rule]:
            self._next_frame[camera, wanted.rule] = now + CAMERA_SECONDS
            self._waiting.add(wanted._replace(served=_own_copy(wanted.served)))
            self.wake.set()

    def _held(self, model: str, name: str) -> Wanted:
        with self._lock:
            wanted = self._flaggable.items.get(name) or self._waiting.items.get(name)
        if wanted and wanted.served.model == model:
            return wanted
        progress = self._models.get(model)
        if not progress or FLAGGED not in progress.capture.active_rules:
            raise NotKeptError(f"The rule {FLAGGED} is not on. See `edgefleet capture start`.")
        if FLAGGED not in progress.rules:
            raise NotKeptError("The capture has reached its limit.")
        raise NotKeptError("Its input is no longer in memory, or was too large to keep.")

    def _keep_next(self) -> float | None:
        """Returns how long to rest, or None if nothing waits."""
        with self._working:
            with self._lock:
                wanted = self._waiting.pop(next(iter(self._waiting.items), ""))
            if wanted is None:
                return None
            start = time.monotonic()
            try:
                self._keep(wanted, None, "")
            except EdgefleetError as error:
                log.debug("An input of %s was not kept: %s", wanted.served.model, error.code)
                return REST * (time.monotonic() - start)
            self._count()
        self.on_kept()
        return 0

    def _keep(self, wanted: Wanted, truth: Answer | None, by: str) -> None:
        served, model = wanted.served, wanted.served.model
        progress = self._models.get(model)
        if progress is None or (rule := progress.rules.get(wanted.rule)) is None:
            raise NotKeptError("The capture has reached its limit.")
        if self._store.about(model, sample_id(served.reply.id)):  # No digest finds a raw frame.
            raise NotKeptError("Another rule has already kept it.")
        release = self._releases.get(model, served.reply.installed)
        if release.input_kind in (CHAT, SPEECH):
            progress.problem = "Chats and speech are never kept."
            raise NotKeptError(progress.problem)
        predictions = _predictions(served.predictions)
        gist = _gist(served, wanted.other, truth)
        if twin := self._store.with_digest(model, digest_of(bytes(served.data))):
            if truth is None or not self._store.label(model, twin, truth, by):
                raise NotKeptError("The same input is already kept.")
            return
        others = self._store.fingerprints(model, gist)
        file = as_file(served, release.input_kind, self._inspector, others)
        sample = Sample(
            id=sample_id(served.reply.id),
            model=model,
            version=served.reply.installed.version,
            task=release.task.name,
            input_kind=release.input_kind,
            rule=wanted.rule,
            camera=served.camera or None,
            predictions=predictions,
            sureness=served.reply.answer.sureness,
            other=wanted.other,
            truth=truth,
            labelled_by=by,
            suffix=file.suffix,
        )
        about = About(sample, Moment.now(), self._limits_for(sample.camera))
        room = Room(rule.disk_bytes, SPARE_BYTES + 2 * release.model_bytes)
        try:
            self._store.add(about, file.data, gist, file.fingerprint, progress.capture.run, room)
        except StoreError as error:
            if progress.problem != (problem := str(error)[:200]):
                log.warning("A sample of %s was not kept. %s", model, problem)
            progress.problem = problem
            raise
        with self._following:
            if progress_now := self._models.get(model):
                capture, progress_now.problem = progress_now.capture, None
                progress_now.taken = self._store.taken(model, capture.run)
                progress_now.rules = open_rules(capture, progress_now.taken)

    def _count(self) -> None:
        with self._following:
            if (changes := self._store.changes) != self._read_at:
                self._totals, self._read_at = self._store.totals(), changes


def _can_be_kept(served: Served) -> bool:
    """Tensors through /v2 are already prepared, so no picture can be had from them."""
    is_small = served.camera or len(served.data) <= MAX_INPUT_BYTES
    return bool(is_small) and not served.is_raw


def _own_copy(served: Served) -> Served:
    is_copied = len(served.data) < COPIED_BYTES and shared_memory_of(served.data) is not None
    return served._replace(data=bytes(served.data)) if is_copied else served


def _predictions(encoded: bytes) -> Answer:
    return tuple(msgspec.json.decode(encoded, type=list[Prediction])[:MAX_PREDICTIONS])


def _gist(served: Served, other: OtherAnswer | None, truth: Answer | None) -> str:
    """What was said of an input. Pictures that look alike are duplicates only if it is the same."""
    signals = served.reply.answer.signals
    said = signals.best and signals.best[0], signals.found, other and other.version
    true = None if truth is None else sorted((it.label, it.values or ()) for it in truth)
    return digest_of(repr((said, true)).encode())[:16]
