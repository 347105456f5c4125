"""Runs two releases on the server's labelled samples, to compare them at each site.

Only samples outside the train split count. What it returns holds counts and ids, and no answer.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from edgefleet.client import Client
from edgefleet.client.http import Document, split_release
from edgefleet.samples import cache
from edgefleet.samples.model import Model
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison import MOST_IDS, Check
from edgefleet_ota.comparison.agreement import with_new_names
from edgefleet_ota.comparison.scores import Rights, check_at_thresholds, rightness
from edgefleet_ota.comparison.sites import MOST_SITES, FieldScores, SiteScores, Tally, summed
from edgefleet_ota.formats import digest_of
from edgefleet_ota.release import Artifact, read_release
from edgefleet_ota.sample_index import TRAIN, Entry
from edgefleet_targets.programs.answers import shortened
from edgefleet_targets.tasks import Predictions, Task
from edgefleet_targets.tasks.truths import has_place

MOST_SAMPLES, MOST_OF_A_SITE = 5000, 1000
# Samples that are nearly all alike, or nearly all the old release's mistakes, flatter any other.
MOST_ALIKE, SOME_RIGHT = 0.9, 0.25

Answers = tuple[Task, list[Predictions | None]]  # None where it gave no answer.
Say = Callable[[str], None]


class HeldOut:
    """A model's labelled samples outside the train split, as many from each site as there are."""

    def __init__(self, client: Client, name: str, say: Say = lambda text: None) -> None:
        self._model, self._say = Model.of(client, name), say
        self._entries = _chosen(self._model)
        self._fetched: list[Entry] | None = None
        self._answers: dict[str, Answers] = {}
        facts = [(it.sha256, it.site, it.label) for it in self._entries]
        self.digest = digest_of(msgspec.json.encode(facts))
        if not self._entries:
            cache.fetch(self._model, ())  # Which deletes those that were erased.

    def __len__(self) -> int:
        return len(self._entries)

    def score(self, old: Path, new: Path, *, allow_code: bool = False) -> FieldScores | None:
        """Compares two releases' folders. At each site, the new one's worst artifact counts.

        Returns None if they do not answer such samples.
        """
        earlier, found = read_release(old), []
        plainest = min(earlier.values(), key=lambda it: it.manifest.target.rank)
        for target, artifact in read_release(new).items():
            pair = earlier.get(target, plainest), artifact
            kinds = {(it.manifest.pipeline.task, it.manifest.pipeline.input_kind) for it in pair}
            if self._entries and kinds == {(self._model.task_name, self._model.input_kind)}:
                was, now = (self._answer(it, allow_code) for it in pair)
                has_steps = bool(artifact.manifest.steps)  # Labels say nothing of what those add.
                found.append(_scores(self._samples, was, now, self.digest, may_vouch=not has_steps))
        return _worst(scored) if (scored := list(filter(None, found))) else None

    @property
    def _samples(self) -> list[Entry]:
        if self._fetched is None:
            self._say(f"Fetching {len(self):,} labelled samples from the field.")
            self._fetched = cache.fetch(self._model, self._entries)
        return self._fetched

    def _answer(self, artifact: Artifact, allow_code: bool) -> Answers:
        manifest = artifact.manifest
        if (key := f"{manifest.version} for {manifest.target.name}") not in self._answers:
            artifact.verify()
            program, _ = artifact.open_program(on_cpu=True, allow_code=allow_code)
            answers: list[Predictions | None] = [None] * len(self._samples)
            self._say(f"Answering them with {key}.")
            for at, entry in enumerate(self._samples):
                with suppress(InputError, ModelError):
                    answers[at] = shortened(program.predict(Path(entry.file).read_bytes()))
            self._answers[key] = program.main.task, answers
        return self._answers[key]


def compare_sites(
    client: Client,
    old: str,
    new: str,
    *,
    allow_code: bool = False,
    progress: Say = lambda text: None,
) -> Document:
    """Compares two published releases at each site, and has the server keep that for rollouts.

    Give each as NAME:VERSION. They run on this machine, unless the samples are as they were.
    """
    known = client.compare_releases(old, new)
    name = split_release(new)[0]
    samples = HeldOut(client, name, progress)
    if not samples and known["field_digest"]:  # What it rested on has gone.
        nothing = FieldScores("", Check("score", "not judged", ""), False, ())
        return client.keep_site_scores(old, new, nothing)
    if not samples or samples.digest == known["field_digest"]:
        return known
    with TemporaryDirectory(prefix="edgefleet-") as scratch:
        targets = [it["target"] for it in client.release(new)["artifacts"]]
        was, now = (download(client, it, targets, Path(scratch)) for it in (old, new))
        found = samples.score(was, now, allow_code=allow_code)
    return client.keep_site_scores(old, new, found) if found else known


def download(
    client: Client, release: str, targets: Sequence[str], into: Path, beside: Path | None = None
) -> Path:
    """Downloads those targets' artifacts, and the plainest if one is missing.

    Files are taken from the release's folder next to `beside`, if there is one.
    """
    offered = [artifact["target"] for artifact in client.release(release)["artifacts"]]
    chosen = {it if it in offered else offered[-1] for it in targets}
    out = into / (name := release.replace(":", "-"))
    for target in chosen if beside else ():
        if beside and (kept := beside.with_name(name) / target).is_dir():
            shutil.copytree(kept, out / target)
    client.download(release, out, chosen)
    return out


def _chosen(model: Model) -> list[Entry]:
    by_site: dict[str, dict[str, Entry]] = defaultdict(dict)
    for it in model.entries(state="labelled"):  # The newest first.
        label = it.label or ()
        is_usable = model.is_whole(label) or (model.place and not any(map(has_place, label)))
        if it.split != TRAIN and is_usable and len(by_site[it.site]) < MOST_OF_A_SITE:
            by_site[it.site].setdefault(it.sha256, it)
    sites = sorted(by_site.values(), key=len, reverse=True)[:MOST_SITES]
    in_turn = chain.from_iterable(zip_longest(*(it.values() for it in sites)))
    return list(islice(filter(None, in_turn), MOST_SAMPLES))


def _scores(
    entries: Sequence[Entry], old: Answers, new: Answers, digest: str, *, may_vouch: bool
) -> FieldScores | None:
    tasks = old[0], new[0]
    rows = [it for it in zip(entries, old[1], new[1], strict=True) if it[1:] != (None, None)]
    if not rows:
        return None
    thresholds = tasks[0].threshold, tasks[1].threshold
    check, rights = check_at_thresholds(
        thresholds, partial(_rights, tasks, rows), "samples from the field"
    )
    by_site = defaultdict(list)
    for (entry, _, _), right in zip(rows, rights, strict=True):
        by_site[entry.site].append((entry, right))
    sites = tuple(_of_site(site, by_site[site]) for site in sorted(by_site))
    whole = summed(it.tally for it in sites)
    truths = Counter(msgspec.json.encode(entry.label) for entry, _, _ in rows)
    old_share, new_share = whole.old_right / len(rows), whole.new_right / len(rows)
    is_fair = min(old_share, new_share) >= SOME_RIGHT
    is_varied = max(truths.values()) <= MOST_ALIKE * len(rows)
    vouches = may_vouch and check.outcome == "pass" and is_fair and is_varied
    return FieldScores(digest, check, vouches, sites)


def _rights(
    tasks: tuple[Task, Task],
    rows: Iterable[tuple[Entry, Predictions | None, Predictions | None]],
    least: float,
) -> list[Rights]:
    old, new = tasks
    scale = old if old.has_classes else new  # Or else each would measure in its own units.
    rights = []
    for entry, was, now in rows:
        truth = with_new_names(old, new, entry.label or ()) if _is_numbered(entry) else entry.label
        was = None if was is None else with_new_names(old, new, was)
        rights.append(
            (
                0.0 if was is None else rightness(scale, truth or (), was, least),
                0.0 if now is None else rightness(new, truth or (), now, least),
            )
        )
    return rights


def _is_numbered(entry: Entry) -> bool:
    """Whether its label was given while a release without class names served."""
    return all(it.label == str(it.index) for it in entry.label or ())


def _of_site(site: str, scored: Sequence[tuple[Entry, Rights]]) -> SiteScores:
    gains = sorted((new - old, entry.id) for entry, (old, new) in scored)
    return SiteScores(
        site,
        Tally.of([right for _, right in scored]),
        gained=tuple(it for gain, it in gains[::-1][:MOST_IDS] if gain > 0),
        lost=tuple(it for gain, it in gains[:MOST_IDS] if gain < 0),
        hidden=sum(bool(entry.limits) for entry, _ in scored),
    )


def _worst(found: Sequence[FieldScores]) -> FieldScores:
    best_first = sorted((it for one in found for it in one.sites), key=lambda it: -it.tally.gain)
    sites = {it.site: it for it in best_first}
    order = ("fail", "not judged", "pass")
    overall = min((it.overall for it in found), key=lambda it: order.index(it.outcome))
    vouches = all(it.vouches for it in found)
    return FieldScores(
        found[0].digest, overall, vouches, tuple(map(sites.__getitem__, sorted(sites)))
    )
