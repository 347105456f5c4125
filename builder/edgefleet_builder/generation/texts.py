"""A generator's data: plain text, chats, or questions with their answers.

The text is dealt into three shares that have no line in common: one shows which weights matter,
one steers the search, and one judges its result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from edgefleet_builder.data.files import plain_heading, read_document, sample_files
from edgefleet_builder.data.records import read_records
from edgefleet_builder.data.texts import TEXT_HEADINGS
from edgefleet_builder.spec import Data, locate
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import parse_headed_table, read_text
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import DataUsed
from edgefleet_targets.chat.request import ChatRequest, Message, read_chat

SUFFIXES = (".txt", ".md", ".rst", ".jsonl", ".json", ".csv", ".tsv")
QUESTIONS = ("question", "prompt", "instruction")
ANSWERS = ("answer", "response", "completion", "output")
BLOCK_CHARACTERS = 1000  # Blocks are shuffled, so that each share draws on all of the text.
LEAST_CHARACTERS, MOST_CHARACTERS = 4000, 120_000  # In a share.
ENOUGH_TO_JUDGE = 20_000  # Characters. On fewer, a model would often keep its budget by luck.
SHORT_LINE = 30  # Such as a heading, which any two texts may have in common.
MOST_QUESTIONS = 200


class Question(NamedTuple):
    chat: ChatRequest
    answer: str


@dataclass
class Texts:
    lines: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)

    @property
    def used(self) -> DataUsed:
        return DataUsed(digest_of("\n".join(self.lines).encode()), len(self.lines))


@dataclass(frozen=True)
class Shares:
    study: str
    search: str
    evaluation: str
    is_held_out: bool  # The last came from the calibration text.


def read_data(data: Data, folder: Path) -> dict[str, Texts]:
    given = {"calibration": data.calibration, "evaluation": data.evaluation}
    found = {
        role: read_texts(locate(written, folder, f"the {role} data"))
        for role, written in given.items()
        if written
    }
    if "evaluation" not in found and found and (held := held_questions(found["calibration"])):
        found["evaluation"] = held
    return found


def held_questions(calibration: Texts) -> Texts | None:
    """A third of its questions, to stand for the evaluation data."""
    questions = calibration.questions[::3]
    said = (text for it in questions for text in (*(m.text for m in it.chat.messages), it.answer))
    return Texts("\n".join(said).split("\n"), questions) if questions else None


def read_texts(path: Path) -> Texts:
    texts = Texts()
    for file in sample_files(path, SUFFIXES) if path.is_dir() else [path]:
        if file.suffix.lower() not in (".jsonl", ".json", ".csv", ".tsv"):
            texts.lines += read_text(file).split("\n")
        for where, fields in _records(file):
            messages = _messages(fields, where)
            texts.lines += [line for it in messages for line in it.text.split("\n")]
            if len(messages) > 1 and messages[-1].role == "assistant":
                asked = ChatRequest(messages=tuple(messages[:-1]))
                texts.questions.append(Question(asked, messages[-1].text))
    if not any(map(str.strip, texts.lines)):
        raise InputError(f"{path} holds no text. Give {', '.join(SUFFIXES)} files.")
    count = min(total := len(texts.questions), MOST_QUESTIONS)  # Evenly, as files may be sorted.
    texts.questions = [texts.questions[it * total // count] for it in range(count)]
    return texts


def deal(calibration: Texts, evaluation: Texts | None) -> Shares:
    judged = _blocks(evaluation.lines) if evaluation else []
    seen = {it.strip() for it in evaluation.lines} if evaluation else set()
    blocks = _blocks([it for it in calibration.lines if _is_new(it, seen)])
    size, third = sum(map(len, judged)), sum(map(len, blocks)) // 3
    if is_held_out := size < max(LEAST_CHARACTERS, min(ENOUGH_TO_JUDGE, third)):
        judged, blocks = [*judged, *blocks[2::3]], [*blocks[::3], *blocks[1::3]]
    shares = ["\n".join(it)[:MOST_CHARACTERS] for it in (blocks[::2], blocks[1::2], judged)]
    if min(map(len, shares)) < LEAST_CHARACTERS:
        raise InputError(
            f"The calibration text is too short. Give at least {5 * LEAST_CHARACTERS:,} characters "
            "that are not in the evaluation text too, and best 100,000."
        )
    return Shares(shares[0], shares[1], shares[2], is_held_out)


def _is_new(line: str, seen: set[str]) -> bool:
    return len(line.strip()) < SHORT_LINE or line.strip() not in seen


def _blocks(lines: Sequence[str]) -> list[str]:
    blocks, seen = [""], set[str]()
    for line in lines:
        if _is_new(line, seen):
            seen.add(line.strip())
            for at in range(0, len(line) + 1, BLOCK_CHARACTERS):
                blocks += [""] * (len(blocks[-1]) >= BLOCK_CHARACTERS)
                blocks[-1] += f"{line}\n"[at : at + BLOCK_CHARACTERS]
    return sorted(filter(None, map(str.strip, blocks)), key=lambda it: digest_of(it.encode()))


def _records(file: Path) -> Iterator[tuple[str, Any]]:
    match file.suffix.lower():
        case ".jsonl":
            yield from read_records(file)
        case ".json":
            listed = found if isinstance(found := read_document(file), list) else [found]
            yield from ((f"{file}, entry {at}", it) for at, it in enumerate(listed, 1))
        case ".csv" | ".tsv":
            known = (*TEXT_HEADINGS, *QUESTIONS)
            text = read_text(file)
            table = parse_headed_table(text, file, lambda it: plain_heading(it) in known)
            if table is None:
                raise InputError(f"{file} needs the header question,answer or a column text.")
            for line, cells in table[1]:
                if any(cells[len(table[0]) :]):
                    raise InputError(
                        f"{file}, line {line}, has extra cells. Put quotes around its text."
                    )
                yield f"{file}, line {line}", dict(zip(table[0], cells, strict=False))


def _messages(fields: Any, where: str) -> Sequence[Message]:
    plain = {plain_heading(k): v for k, v in fields.items()} if isinstance(fields, dict) else {}

    def first(keys: Sequence[str]) -> str:
        found = (str(plain[it]).strip() for it in keys if plain.get(it) not in (None, ""))
        return next(found, "").encode(errors="replace").decode()

    if "messages" in plain:
        try:
            return read_chat({"messages": plain["messages"]}).messages
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
    if question := first(QUESTIONS):
        asked = Message("user", f"{question}\n{first(['input'])}".strip())
        return [asked, *([Message("assistant", answer)] if (answer := first(ANSWERS)) else [])]
    if text := first(TEXT_HEADINGS):
        return [Message("user", text)]
    raise InputError(f"{where} needs a text, messages, or a question and an answer.")
