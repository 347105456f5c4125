"""Holds a generator against Transformers, and against what any working one does.

Each check yields its faults, with the name by which a spec can accept them.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from edgefleet_builder.generation import prompts
from edgefleet_builder.generation.questions import likeliest_answer
from edgefleet_builder.generation.reference import Expected
from edgefleet_builder.generation.scoring import perplexity
from edgefleet_builder.generation.source import ChatSource
from edgefleet_builder.spec import Check
from edgefleet_common.errors import InputError
from edgefleet_targets.chat.pipeline import ChatPipeline
from edgefleet_targets.chat.request import ChatRequest
from edgefleet_targets.chat.slots import shared_length
from edgefleet_targets.runtimes.llama_cpp.server import Server
from edgefleet_targets.tasks import Prediction

MOST_DISTANCE = 0.05  # From Transformers' probabilities, on average.
ANSWER_TOKENS = 128
ENOUGH_FINISHED, FEWEST_FINISHED, MOST_REPEATING = 3, 2, 2  # Of the known questions.
_ANSWER = "Zebra"

Faults = Iterator[tuple[Check, str]]


def compared_chats() -> list[ChatRequest]:
    return [*prompts.questions()[:3], *map(prompts.chat_of, prompts.AWKWARD)]


def after_an_answer(server: Server) -> str:
    """What the template writes from the end of an answer to the next message."""
    turns = [("user", "A"), ("assistant", _ANSWER), ("user", _ANSWER)]
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        return [*server.render(messages, prompts.STEADY).split(_ANSWER), ""][1].lstrip()
    except InputError as error:
        raise InputError(f"The chat template does not work. {error}") from error


def markers_in(template: str, source: ChatSource) -> set[str]:
    return {it for it in source.facts.controls.values() if len(it) > 1 and it in template}


def template_faults(source: ChatSource, template: str, ending: str) -> Faults:
    own = markers_in(source.template or "", source)
    if own and not own & markers_in(template, source):
        yield "template", f"The template has none of the model's markers, such as {min(own)}."
    is_token = ending.startswith(tuple(source.facts.controls.values()))
    if not is_token and (marker := re.match(r"<[^<>\s]+>", ending)):
        said = f"The template ends an answer with {marker[0]}, which is no token of this model"
        yield "template", f"{said}, so it belongs to another."


def conversion_faults(model: ChatPipeline, expected: Sequence[Expected | None]) -> Faults:
    """`model` must have no system prompt."""
    distances = []
    for chat, theirs in zip(compared_chats(), expected, strict=True):
        if theirs is None:
            continue
        if (tokens := model.input.tokens(chat)) != theirs.tokens:
            yield _other_tokens(model, tokens, theirs)
            return
        own = [Prediction(it.index, "", it.score) for it in model.predict(chat)]  # type: ignore[arg-type]
        distances.append(model.task.distance([Prediction(i, "", p) for i, p in theirs.next], own))
    if not distances:
        raise InputError("Transformers cannot apply the chat template. Check that it is Jinja.")
    if (distance := fmean(distances)) > MOST_DISTANCE:
        raise InputError(
            f"Converted to GGUF, the model's probabilities differ from Transformers' by "
            f"{distance:.0%}. Convert it with llama.cpp's own script, and give that file."
        )


def _other_tokens(model: ChatPipeline, tokens: list[int], theirs: Expected) -> tuple[Check, str]:
    """Tells the tokenizer's fault from the template's, by tokenising Transformers' own prompt."""
    alone = model.server.tokenise(theirs.prompt)
    kind: Check = "template" if alone == theirs.tokens else "tokenizer"
    own = tokens if kind == "template" else alone
    at = shared_length(own, theirs.tokens)
    return kind, (
        f"llama.cpp applies the {kind} otherwise than Transformers: from token {at} it gives "
        f"{own[at : at + 4]}, and not {theirs.tokens[at : at + 4]}, for {theirs.prompt[-200:]!r}."
    )


def language_faults(source: ChatSource) -> Faults:
    """With another model's tokenizer, a model can do little better than guess."""
    found = perplexity(source.path.absolute(), prompts.plain_text(), 64)
    if not found <= 4 * math.sqrt(source.facts.vocabulary):
        said = f"Its perplexity on simple English is {found:,.0f}, so it cannot read that"
        yield "tokenizer", f"{said}. Is the tokenizer its own, and are the weights trained?"


def answer_faults(model: ChatPipeline) -> Faults:
    endings, sample = Counter[str](), ""
    for chat in prompts.questions():
        text, usage = likeliest_answer(model, chat, ANSWER_TOKENS)
        ending = usage.ending if text.strip() else "empty"
        endings[ending] += 1
        sample = text[-80:] if ending == "repeating" or not sample else sample
        if endings["finished"] >= ENOUGH_FINISHED and endings["repeating"] < MOST_REPEATING:
            return
    asked = f"of {endings.total()} simple questions"
    if endings["repeating"] >= MOST_REPEATING:
        yield "repetition", f"It repeats itself on {endings['repeating']} {asked}: {sample!r}."
    elif endings["finished"] < FEWEST_FINISHED:
        said = f"It answers and then stops on only {endings['finished']} {asked}"
        yield "endless", f"{said}. Was it trained with this template, and its stop token?"
