"""Runs one set of weights as a device will, and writes it as the artifact of any target."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_builder.generation import checks, prompts, questions
from edgefleet_builder.generation.job import ChatJob
from edgefleet_builder.generation.source import MODEL
from edgefleet_builder.generation.weights import Weights
from edgefleet_builder.report import Measure
from edgefleet_ota.comparison.recorded import Recorded, RecordedAnswers, sample_key
from edgefleet_ota.formats import CHAT_INPUT, digest_of, feature_of
from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers
from edgefleet_ota.manifest import File, Manifest, Scores, TensorMap, encode_manifest
from edgefleet_ota.release import describe_file
from edgefleet_targets.chat.pipeline import ChatPipeline
from edgefleet_targets.chat.spec import GENERATION, LLAMA_CPP, Usage
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes.llama_cpp.server import BATCH_TOKENS
from edgefleet_targets.tasks import TASKS, Prediction

METRIC = "same top token"
# Processors round 8-bit activations differently, which moves probabilities by a few points.
MAX_DISTANCE, MAX_MEAN_DISTANCE = 0.4, 0.12
SERVER_BYTES = 60 * 10**6  # Its code, its vocabulary and its buffers.
TIMED_RUNS, TIMED_TOKENS = 3, 24


@dataclass(frozen=True)
class Tried:
    """What some weights did on the build machine."""

    weights: Weights
    known: dict[bytes, tuple[Prediction, ...]]  # By each known chat.
    answers: list[str]  # To the questions,
    recall: Measure | None  # and their score.
    timings: list[Usage]
    peak_bytes: int
    runtime_version: str


def try_out(job: ChatJob, weights: Weights) -> Tried:
    """Raises InputError if the weights fail a check that their source passed."""
    job.progress.say("making known answers, and measuring speed")
    with job.running(weights.path, threads=1) as model:
        bodies = list(map(msgspec.json.encode, prompts.known_chats()))
        known = {it: tuple(model.predict(it)) for it in bodies}
        timings = [_time(model, it) for it in range(TIMED_RUNS)]
        peak, runtime = model.server.process.peak_memory(), model.server.version
    answers = job.source_answers
    if weights.found:
        with job.running(weights.path) as model:
            job.refuse(checks.answer_faults(model))
            answers = questions.answer_all(model, job.questions, job.progress)
    budget = job.spec.budget.max_drop
    recall = (
        questions.measure(job.questions, job.source_answers, answers, budget) if answers else None
    )
    return Tried(weights, known, answers, recall, timings, peak, runtime)


def _time(model: ChatPipeline, run: int) -> Usage:
    chat = prompts.questions()[run]
    endless = dict.fromkeys(model.chat.stop_tokens, -100.0)
    prompt = model.input.tokens(chat)
    prompt = prompt[run:] + prompt[:run]  # So that no run finds its beginning in the cache.
    asked = replace(chat, temperature=0, max_tokens=TIMED_TOKENS, logit_bias=endless)
    return model.generate(asked, prompt).usage


def memory_needed(job: ChatJob, weights: Weights) -> int:
    """The weights, the cache for every caller's whole context, and llama.cpp's own needs."""
    tokens, facts = job.chat.cache_tokens, weights.facts
    working = SERVER_BYTES + BATCH_TOKENS * 6 * job.chat.context + 4 * facts.vocabulary * 32
    return weights.path.stat().st_size + tokens * facts.cache_bytes + working


def write_artifact(
    job: ChatJob, tried: Tried, target: Target, method: str, release: Path
) -> Manifest:
    def add(name: str, content: bytes) -> File:
        (path := release / target.name / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return describe_file(release, f"{target.name}/{name}")

    weights, found = tried.weights, tried.weights.found
    tensor_map = add(f"{MODEL}.tensors.json", msgspec.json.encode(TensorMap(weights.facts.spans)))
    shutil.copyfile(weights.path, release / target.name / MODEL)
    inputs = [add(f"known/{digest_of(it)[:12]}.json", it) for it in tried.known]
    cases = tuple(map(KnownAnswer, (it.path for it in inputs), tried.known.values()))
    recorded = {sample_key(digest_of(body)): Recorded(it) for body, it in tried.known.items()}
    recipe = msgspec.to_builtins(found.recipe) if found else {"types": weights.facts.types}
    manifest = Manifest(
        requires=(feature_of(TASKS, GENERATION), CHAT_INPUT),
        name=job.spec.name,
        version=job.spec.version,
        target=target,
        precision="mixed" if weights.facts.is_quantised else "fp16",
        pipeline=job.pipeline_spec,
        model_files=(
            replace(describe_file(release, f"{target.name}/{MODEL}"), tensor_map=tensor_map),
        ),
        known_answer_files=tuple(inputs),
        known_answers=KnownAnswers(cases, MAX_DISTANCE, MAX_MEAN_DISTANCE, synthetic=True),
        scores=_scores(tried, method),
        recorded_answers=add(
            "answers.json", msgspec.json.encode(RecordedAnswers(samples=recorded))
        ),
        source_sha256=job.source.digest,
        origin=job.source.origin,
        data={role: it.used for role, it in job.data.items()},
        recipe=recipe | {"budget": job.spec.budget.min_agreement},
        tools={"edgefleet": version("edgefleet"), "gguf": version("gguf")}
        | {LLAMA_CPP: tried.runtime_version},
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    return manifest


def _scores(tried: Tried, method: str) -> Scores:
    """Those on the questions if there are any, as they can tell a worse release from a better."""
    if it := tried.recall:
        figures = {"score": it.score, "reference": it.reference, "samples": it.samples}
        return Scores(metric=it.metric, method=method, labelled=True, **figures)  # type: ignore[arg-type]
    score = found.score if (found := tried.weights.found) else None
    return Scores(
        metric=METRIC,
        score=score.same_top if score else 100,
        reference=100,
        samples=score.tokens if score else 0,
        method=method if score else "as the source itself",
    )
