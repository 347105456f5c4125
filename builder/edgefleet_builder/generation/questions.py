"""Scores a generator on the user's questions, by how much of each right answer its own holds."""

import math
import re
from collections.abc import Sequence
from statistics import fmean, pstdev

from msgspec.structs import replace

from edgefleet_builder.generation.prompts import STEADY
from edgefleet_builder.generation.texts import Question
from edgefleet_builder.progress import Progress
from edgefleet_builder.report import Measure
from edgefleet_common.errors import InputError
from edgefleet_targets.chat.pipeline import ChatPipeline, Completion
from edgefleet_targets.chat.request import ChatRequest

METRIC = "answer recall"
SPARE_TOKENS = 48  # Beyond the right answer's own.


def likeliest_answer(model: ChatPipeline, chat: ChatRequest, most_tokens: int) -> Completion:
    chat = replace(chat, temperature=0, max_tokens=most_tokens, chat_template_kwargs=STEADY)
    return model.generate(chat, model.input.tokens(chat))


def answer_all(model: ChatPipeline, questions: Sequence[Question], progress: Progress) -> list[str]:
    answers = []
    for number, it in enumerate(progress.track(questions, "answering the questions"), 1):
        try:
            answers.append(
                likeliest_answer(model, it.chat, len(it.answer) // 3 + SPARE_TOKENS).text
            )
        except InputError as error:
            raise InputError(f"Question {number} of the evaluation data: {error}") from error
    return answers


def recall(right: str, said: str) -> float:
    wanted, got = (set(re.findall(r"\w+", it.casefold())) for it in (right, said))
    return len(wanted & got) / len(wanted) if wanted else float(right in said)


def measure(
    questions: Sequence[Question], source: Sequence[str], own: Sequence[str], budget: float
) -> Measure:
    theirs, ours = (
        [100 * recall(it.answer, said) for it, said in zip(questions, side, strict=True)]
        for side in (source, own)
    )
    drops = [a - b for a, b in zip(theirs, ours, strict=True)]
    drop, margin = fmean(drops), 1.96 * pstdev(drops) / math.sqrt(len(drops))
    interval = round(drop - margin, 2), round(drop + margin, 2)
    scores = round(fmean(ours), 3), round(fmean(theirs), 3)
    return Measure(METRIC, *scores, interval, budget, len(drops), labelled=True)


def is_clearly_worse(found: Measure) -> bool:
    """One changed token changes all that follows, so chance alone moves a score by points."""
    return not found.passed and found.interval[0] > 0
