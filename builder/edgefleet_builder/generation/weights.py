"""A generator's weights: the source as it is, or the result of a search, which is kept."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from edgefleet_builder.generation import questions
from edgefleet_builder.generation.gguf_file import Facts, read_facts
from edgefleet_builder.generation.job import ChatJob
from edgefleet_builder.generation.quantising import Quantiser
from edgefleet_builder.generation.search import Earlier, Recipe, Result, Search
from edgefleet_builder.generation.source import FACTS, MODEL
from edgefleet_builder.generation.stored import code_of, stored
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.release import Artifact, verify_file
from edgefleet_targets.runtimes.llama_cpp.programs import SERVER, find_program, version_of

RESULT = "result.json"


@dataclass(frozen=True)
class Weights:
    path: Path
    facts: Facts
    found: Result | None = None  # None for the source itself.


def as_it_is(job: ChatJob) -> Weights:
    return Weights(job.source.path, job.source.facts)


def searched(job: ChatJob, previous: Sequence[Artifact]) -> Weights:
    """`previous` are the artifacts whose recipe may be tried first."""
    shares, weights, budget = job.shares, job.weights, job.spec.budget
    assert shares is not None
    assert weights is not None
    recipes = ((it, _recipe(it, budget.min_agreement)) for it in previous)
    old, recipe = next(((it, found) for it, found in recipes if found), (None, None))

    def search(entry: Path) -> None:
        with tempfile.TemporaryDirectory(dir=entry.parent) as name:
            quantiser = Quantiser(job.source, weights, Path(name))
            allowed = round(100 * (1 - budget.min_agreement), 6)
            earlier = (
                Earlier(recipe, partial(_keep_unchanged, old, recipe)) if old and recipe else None
            )
            finder = Search(job.source, quantiser, shares, allowed, Path(name), job.progress)
            result = finder.run(entry / MODEL, earlier, partial(_objection, job))
        (entry / RESULT).write_bytes(msgspec.json.encode(result))
        (entry / FACTS).write_bytes(msgspec.json.encode(read_facts(entry / MODEL)))

    is_same_model = old is not None and old.manifest.source_sha256 == job.source.digest
    key = (
        (job.source.digest, shares, budget, job.questions and (job.questions, job.chat)),
        None if is_same_model or old is None else old.manifest.model_files,
        version_of(find_program(SERVER)),
        code_of("search", "quantising", "scoring", "../importing/exporters/language"),
    )
    entry = stored("quantised", key, search, rebuild=job.rebuild)
    facts = msgspec.json.decode((entry / FACTS).read_bytes(), type=Facts)
    return Weights(
        entry / MODEL, facts, msgspec.json.decode((entry / RESULT).read_bytes(), type=Result)
    )


def _recipe(artifact: Artifact, budget: float) -> Recipe | None:
    """None if it was made for another budget, which wants another size."""
    try:
        recipe = msgspec.convert(artifact.manifest.recipe, Recipe)
    except msgspec.ValidationError:  # It is of another kind of model.
        return None
    return recipe if recipe.sources and artifact.manifest.recipe.get("budget") == budget else None


def _objection(job: ChatJob, path: Path) -> str | None:
    if not job.questions:
        return None
    with job.running(path) as model:
        own = questions.answer_all(model, job.questions, job.progress)
    found = questions.measure(job.questions, job.source_answers, own, job.spec.budget.max_drop)
    is_worse = questions.is_clearly_worse(found)
    return f"It loses {found.drop:.1f} points of {found.metric}." if is_worse else None


def _keep_unchanged(old: Artifact, was: Recipe, path: Path, now: Recipe) -> None:
    """Takes the earlier bytes of each tensor that a fine-tune left alone, so a delta skips it."""
    try:
        verify_file(old.release, file := old.manifest.model_files[0])
    except EdgefleetError:
        return
    before = {it.name: it for it in read_facts(old.release / file.path).spans}
    spans = read_facts(path).spans
    with (old.release / file.path).open("rb") as source, path.open("r+b") as out:
        for it in spans:
            is_same = now.sources.get(it.name, "new") == was.sources.get(it.name)
            if is_same and before[it.name].length == it.length:
                source.seek(before[it.name].offset)
                os.pwrite(out.fileno(), source.read(it.length), it.offset)
