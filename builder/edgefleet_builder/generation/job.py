"""A generator's build job: its spec, model and data, read and checked once for all targets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.generation import checks, prompts
from edgefleet_builder.generation.questions import answer_all
from edgefleet_builder.generation.reference import ask_transformers
from edgefleet_builder.generation.source import USUAL_CONTEXT, ChatSource, open_chat_source
from edgefleet_builder.generation.texts import Question, Shares, Texts, deal, read_data
from edgefleet_builder.importing import find_source
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import Check, Generation, Spec, how_to_accept, locate
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.text_files import read_text
from edgefleet_targets.chat.pipeline import ChatPipeline
from edgefleet_targets.chat.spec import GENERATION, MAX_TEMPLATE_CHARACTERS, ChatSpec, Sampling
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.runtimes.llama_cpp.programs import SERVER, find_program
from edgefleet_targets.runtimes.llama_cpp.server import Server

CACHE_STEP = 256  # llama.cpp rounds its cache up to this many tokens.
_OTHER_KEYS = ("labels", "input", "audio", "rows", "text", "steps")


@dataclass
class ChatJob:
    spec: Spec
    source: ChatSource
    chat: ChatSpec
    data: dict[str, Texts]
    shares: Shares | None  # Only if something is to be quantised.
    progress: Progress
    rebuild: bool
    weights: Path | None = None  # How much each matters.
    source_answers: list[str] = field(default_factory=list)  # To the questions.
    warnings: list[str] = field(default_factory=list)

    @property
    def questions(self) -> list[Question]:
        return self.data["evaluation"].questions if "evaluation" in self.data else []

    @property
    def pipeline_spec(self) -> PipelineSpec:
        return PipelineSpec(task=GENERATION, inputs=(), outputs=(), chat=self.chat)

    @contextmanager
    def running(self, path: Path, threads: int = 0) -> Iterator[ChatPipeline]:
        """Loads a model with the job's settings, for one caller."""
        spec = replace(self.pipeline_spec, chat=(chat := replace(self.chat, concurrency=1)))
        try:
            server = Server(path, chat, "cpu", threads)
        except ModelError as error:
            raise InputError(str(error)) from error
        try:
            yield ChatPipeline(spec, server)
        finally:
            server.close()

    def refuse(self, faults: Iterable[tuple[Check, str]]) -> None:
        for check, sentence in faults:
            if check not in self.spec.checks.accept:
                raise InputError(f"{sentence} {how_to_accept(check)}")
            self.warnings.append(sentence)


def open_job(
    spec: Spec, path: Path, progress: Progress, *, quantises: bool, rebuild: bool
) -> ChatJob:
    if key := next((it for it in _OTHER_KEYS if getattr(spec, it)), None):
        raise InputError(f"{path}: a generator takes no {key}. Remove it.")
    if spec.budget.min_speedup or not spec.known_answers.synthetic:
        raise InputError(f"{path}: a generator takes neither min_speedup nor your known answers.")
    find_program(SERVER)
    settings, data = spec.generation or Generation(), read_data(spec.data, path.parent)
    found, shares = find_source(spec.source, path.parent, progress), None
    if quantises and found.kind != "gguf":
        if "calibration" not in data:
            raise InputError(
                "Quantising a generator needs calibration data. Under [data], set `calibration` "
                "to a file or a folder with about 100,000 characters of typical text."
            )
        shares = deal(data["calibration"], data.get("evaluation"))
    source = open_chat_source(found, settings.context, progress, rebuild=rebuild)
    chat = _first_spec(settings, source, path.parent)
    job = ChatJob(spec, source, chat, data, shares, progress, rebuild)
    _check_source(job)
    return job


def _first_spec(settings: Generation, source: ChatSource, folder: Path) -> ChatSpec:
    template = source.template
    if settings.template:
        template = read_text(locate(settings.template, folder, "the template"))
    if not template or len(template) > MAX_TEMPLATE_CHARACTERS:
        raise InputError(
            f"{source.origin.location} has no usable chat template. Take a model that was tuned "
            "for chat, or name a Jinja file as `template` under [generation]."
        )
    if (context := settings.context or min(USUAL_CONTEXT, source.facts.context)) > (
        longest := source.facts.context
    ):
        raise InputError(f"The context is {context:,}, and the model was made for {longest:,}.")
    if not source.end_tokens:
        raise InputError(f"{source.origin.location} names no token that ends an answer.")
    return ChatSpec(
        template=template,
        system=settings.system,
        context=context,
        concurrency=settings.concurrency,
        stop_tokens=source.end_tokens,
        sampling=Sampling(**source.sampling.given | settings.given),  # type: ignore[arg-type]
    )


def _check_source(job: ChatJob) -> None:
    """Checks the source, and completes the job's `chat` with what that shows."""
    source, template = job.source, job.chat.template
    job.progress.say("checking the template and the tokenizer")
    with job.running(source.path) as model:
        server = model.server

        def with_chat(chat: ChatSpec) -> ChatPipeline:
            return ChatPipeline(replace(model.spec, chat=replace(chat, concurrency=1)), server)

        job.refuse(
            checks.template_faults(source, template, ending := checks.after_an_answer(server))
        )
        job.refuse(checks.language_faults(source))
        job.chat = _with_markers(job, ending)
        if source.checkpoint:
            text, chats = job.shares.study if job.shares else "", checks.compared_chats()
            theirs = ask_transformers(
                source, template, chats, text, job.progress, rebuild=job.rebuild
            )
            first, start = (
                next(filter(None, theirs.answers), None),
                server.tokenise("", add_start=True),
            )
            adds_start = first is not None and first.tokens[:1] == start
            job.chat, job.weights = replace(job.chat, adds_start=adds_start), theirs.weights
            plain = with_chat(replace(job.chat, system=None))
            job.refuse(checks.conversion_faults(plain, theirs.answers))
        job.progress.say("checking its answers")
        job.refuse(checks.answer_faults(model := with_chat(job.chat)))
        longest = max(len(model.input.tokens(it)) for it in prompts.known_chats())
        job.chat = replace(job.chat, known_tokens=(longest // CACHE_STEP + 1) * CACHE_STEP)
        job.source_answers = answer_all(model, job.questions, job.progress)


def _with_markers(job: ChatJob, ending: str) -> ChatSpec:
    """Adds the template's end of a turn to the stop tokens, as a configuration often lacks it."""
    controls, stops = job.source.facts.controls, job.chat.stop_tokens
    ends = [at for at, it in controls.items() if it and ending.startswith(it) and at not in stops]
    job.warnings += [
        f"The model's configuration lacks the stop token {controls[it]}. It was added."
        for it in ends
    ]
    stops = (*stops, *ends)
    markers = checks.markers_in(job.chat.template, job.source)
    # A template may piece a marker together. Tokens with a number are spares, often hundreds.
    used = (it for at, it in controls.items() if at in stops or not any(map(str.isdigit, it)))
    markers |= {it for it in used if len(it) > 1}
    return replace(job.chat, stop_tokens=stops, markers=tuple(sorted(markers)))
