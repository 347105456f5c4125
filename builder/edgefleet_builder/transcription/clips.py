"""Reads recordings, with their transcripts if there are any."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from edgefleet_builder.data.files import SOUNDS, parse_json, plain_heading, sample_files
from edgefleet_builder.data.paths import FileFinder, choose_split
from edgefleet_builder.data.sounds import SOUND_FOLDERS
from edgefleet_builder.spec import Data, locate
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import parse_headed_table, read_text
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import DataUsed

MAX_CLIPS = 500  # Of more, so many are taken evenly.
HEADINGS = ("text", "transcript", "transcription", "sentence")
SUFFIXES = (*SOUNDS, ".mp4", ".webm")
FORMS = "a folder of sounds, or a CSV, TSV or JSONL file with each one's path and `text`"


@dataclass(frozen=True)
class Clip:
    path: Path
    text: str | None


@dataclass(frozen=True)
class Clips:
    clips: list[Clip]

    @cached_property
    def digests(self) -> list[str]:
        return [digest_of_file(it.path) for it in self.clips]

    @property
    def texts(self) -> list[str] | None:
        return None if self.clips[0].text is None else [it.text or "" for it in self.clips]

    @property
    def used(self) -> DataUsed:
        return DataUsed(digest_of(msgspec.json.encode((self.digests, self.texts))), len(self.clips))


def read_data(data: Data, folder: Path) -> Clips | None:
    """Nothing is calibrated, so one set is enough."""
    written = data.evaluation or data.calibration
    return read_clips(locate(written, folder, "the data")) if written else None


def read_clips(path: Path) -> Clips:
    clips = _in_folder(path) if path.is_dir() else _in_file(path)
    if not clips:
        raise InputError(f"{path} holds no sound. Give {FORMS}.")
    if 0 < len(lacking := [it for it in clips if it.text is None]) < len(clips):
        raise InputError(f"{lacking[0].path} has no transcript, and other clips have. Add it.")
    count = min(len(clips), MAX_CLIPS)
    return Clips([clips[it * len(clips) // count] for it in range(count)])


def _in_folder(folder: Path) -> list[Clip]:
    inner, files = choose_split(
        folder, sample_files(folder, SUFFIXES), "evaluation", has_classes=True
    )
    for place in (inner, folder):
        for table in (place / "metadata.csv", place / "metadata.jsonl"):
            if table.is_file():
                return _in_file(table)
    listed = {  # As LibriSpeech has them.
        name: text
        for file in sample_files(inner, (".trans.txt",))
        for name, _, text in (it.partition(" ") for it in read_text(file).splitlines())
    }
    beside = ((it, it.with_suffix(".txt")) for it in files)
    return [
        Clip(it, read_text(own) if own.is_file() else listed.get(it.stem)) for it, own in beside
    ]


def _in_file(path: Path) -> list[Clip]:
    if path.name.lower().endswith(SUFFIXES):
        return [Clip(path, None)]
    finder = FileFinder([path.parent, *(path.parent / it for it in SOUND_FOLDERS)])
    clips = []
    for line, row in _records(path) if path.suffix.lower() == ".jsonl" else _rows(path):
        where, fields = f"{path}, line {line}", {plain_heading(key): it for key, it in row}
        text = next((fields[it] for it in HEADINGS if it in fields), None)
        others = (str(it) for key, it in fields.items() if key not in HEADINGS)
        if not (name := next((it for it in others if it.lower().endswith(SUFFIXES)), None)):
            raise InputError(f"{where} names no sound.")
        clips.append(Clip(finder.find(name, where), None if text is None else str(text)))
    return clips


_Row = tuple[int, Iterable[tuple[str, object]]]


def _records(path: Path) -> Iterator[_Row]:
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if text.strip():
            record = parse_json(text, f"{path}, line {line},")
            yield line, record.items() if isinstance(record, dict) else ()


def _rows(path: Path) -> Iterator[_Row]:
    table = parse_headed_table(read_text(path), path, lambda it: plain_heading(it) in HEADINGS)
    if table is None:
        raise InputError(f"{path} has no column of transcripts. Give {FORMS}.")
    header: Sequence[str] = table[0]
    for line, cells in table[1]:
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}, has extra cells. Put quotes around its text.")
        yield line, zip(header, [*cells, *[""] * len(header)], strict=False)
