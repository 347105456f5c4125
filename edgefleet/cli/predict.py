"""`edgefleet run` and `watch`: a release's answers on this machine."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from edgefleet.cli.console import JsonFlag, emit, err, out, print_table, printable
from edgefleet.cli.options import AllowCode
from edgefleet_common.durable import replacing
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text
from edgefleet_targets.programs import Program
from edgefleet_targets.tasks import TASKS, Prediction, Task

if TYPE_CHECKING:
    from PIL import Image

    from edgefleet.pipeline import Pipeline

DRAWN_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}

app = typer.Typer()


@app.command()
def run(
    release: Annotated[Path, typer.Argument(help="A release's folder.")],
    files: Annotated[
        list[str], typer.Argument(help="Pictures, sounds, texts, chats, tables or arrays.")
    ],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="By default, the best for this machine.")
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(help="Draw the answer into this PNG or JPEG file. For several, a folder."),
    ] = None,
    allow_code: AllowCode = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer for some files as a device would, on this machine's CPU if need be."""
    from edgefleet.pipeline import Pipeline
    from edgefleet.tables import AnsweredTable
    from edgefleet_targets.rows.tables import SUFFIXES as TABLES

    drawings = _drawings(draw, files) if draw else {}
    pipeline = Pipeline.open(release, target, allow_code=allow_code)
    used, spec = pipeline.execution, pipeline.manifest.pipeline
    where = "this CPU, as a stand-in" if used.stand_in else used.processor
    err.print(f"{pipeline.target}: {used.runtime} {used.runtime_version} on {where}")
    if spec.chat:
        return _chat(pipeline, files, draw, as_json)
    answers: dict[tuple[str, int | None], list[Prediction]] = {}  # By file, and a table's line.
    for file in files:
        path = Path(file)
        if spec.rows and path.suffix.lower() in TABLES:
            table = AnsweredTable(pipeline.program, path)
            answers |= {(file, line): it for line, it in table.answers.items()}
            if drawing := drawings.get(file):
                _save(table.draw(), drawing)
            continue
        try:
            is_text = spec.text and path.suffix.lower() != ".json"
            given = path.read_text("utf-8-sig").strip() if is_text else path.read_bytes()
            answers[file, None] = pipeline.predict(given)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 text, which this model takes.") from error
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        if drawing := drawings.get(file):
            _save(pipeline.draw(given, answers[file, None]), drawing)
    task = TASKS.find(spec.task)(spec.output, ())
    documents = [_document(task, *place, it) for place, it in answers.items()]
    added = {key: None for found in answers.values() for it in found for key in it.extra or ()}
    fields = list(added) if pipeline.manifest.steps else []
    rows = (
        row
        for (file, line), found in answers.items()
        for row in _rows(pipeline.program, f"{file}:{line}" if line else file, found, fields)
    )
    columns = ("File", *task.columns, *map(printable, fields))
    show = partial(_show_texts, answers) if spec.speech else partial(print_table, columns, rows)
    return emit(documents, as_json, show)


def _show_texts(answers: dict[tuple[str, int | None], list[Prediction]]) -> None:
    for (file, _), (it,) in answers.items():
        out.print(printable(f"{file}: " * (len(answers) > 1) + it.label), soft_wrap=True)


def _chat(pipeline: "Pipeline", files: list[str], draw: Path | None, as_json: bool) -> None:
    """Each file holds one message, or as JSON a whole request."""
    if draw:
        raise InputError("A generator's answer cannot be drawn. Leave out --draw.")
    documents = []
    for file in files:
        given = read_text(path := Path(file), limit_mb=2).strip()
        try:
            text, usage = pipeline.chat(given.encode() if path.suffix.lower() == ".json" else given)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        documents.append({"file": file, "text": text, **msgspec.structs.asdict(usage)})

    def show() -> None:
        for it in documents:
            out.print(*map(printable, it["text"].split("\n")), sep="\n", soft_wrap=True)
            figures = "{file}: {prompt_tokens} tokens read, {tokens} written, {ending}"
            err.print(printable(figures.format(**it)))

    emit(documents, as_json, show)


@app.command()
def watch(
    release: Annotated[Path, typer.Argument(help="A release's folder.")],
    video: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Or a file of sound.")],
    config: Annotated[Path, typer.Option(help="A file like agent.toml, with the camera.")],
    camera: Annotated[str | None, typer.Option(help="Needed if it has several.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write an annotated MP4.")] = None,
    fps: Annotated[float | None, typer.Option(min=0.01, help="By default, every frame.")] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="By default, the best for this machine.")
    ] = None,
    allow_code: AllowCode = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a camera's rules over a file of video or sound, and list their events."""
    from edgefleet import rehearsing

    with err.status("Starting") as status:
        result = rehearsing.watch(
            release,
            video,
            config,
            camera,
            out=out,
            fps=fps,
            target=target,
            allow_code=allow_code,
            progress=lambda seconds: status.update(f"At {seconds:.0f} s"),
        )
    columns = ("Time", "Rule", "Type", "Label", "Track", "Direction")
    rows = [[it.get(key.lower()) or "" for key in columns] for it in result["events"]]
    emit(
        result,
        as_json,
        lambda: print_table(columns, rows, f"No event in {result['frames']} frames."),
    )


def _document(task: Task, file: str, line: int | None, answer: list[Prediction]) -> dict[str, Any]:
    reply: Any = task.reply(answer)
    fields: dict[str, Any] = {task.reply_key: reply} if task.reply_key else reply
    return {"file": file} | ({"line": line} if line else {}) | fields


def _save(image: "Image.Image", drawing: Path) -> None:
    try:
        with replacing(drawing) as out:
            image.save(out, DRAWN_FORMATS[drawing.suffix.lower()])
    except OSError as error:
        raise InputError(f"Cannot write {drawing}: {error.strerror}.") from error
    err.print(f"Drew {printable(str(drawing))}", markup=False)


def _drawings(draw: Path, files: list[str]) -> dict[str, Path]:
    """Where each file's drawing goes. None takes the place of an input, or of another drawing."""
    paths: dict[str, Path] = {}
    if draw.suffix.lower() in DRAWN_FORMATS and not draw.is_dir():
        if len(files) > 1:
            raise InputError(f"{draw} holds one drawing. For several files, give --draw a folder.")
        paths[files[0]] = draw
    elif draw.is_file() or (draw.suffix and len(files) == 1 and not draw.is_dir()):
        raise InputError(f"Give --draw a .png or .jpg file, or a folder, and not {draw}.")
    else:
        taken = set[str]()
        for file in dict.fromkeys(files):
            stem = Path(file).stem
            names = (f"{stem}{f'-{n}' * (n > 1)}.png" for n in range(1, len(files) + 1))
            taken.add(name := next(it for it in names if it not in taken))
            paths[file] = draw / name
    inputs = {Path(file).resolve() for file in files}
    if same := next((it for it in paths.values() if it.resolve() in inputs), None):
        raise InputError(f"{same} is an input. Give --draw another name.")
    return paths


def _rows(
    program: Program, file: str, answer: list[Prediction], fields: list[str]
) -> Iterator[tuple[str, ...]]:
    if not answer:
        yield file, "nothing found"
    for place, prediction in enumerate(answer):
        added = (_field(program, name, prediction) for name in fields)
        yield "" if place else file, *program.main.task.cells(prediction), *added


def _field(program: Program, name: str, prediction: Prediction) -> str:
    """A part's best answer, or the beginning of what a Python step has added."""
    if found := program.metrics.part_answer(name, prediction):
        return " ".join(program.parts[name].task.cells(found[0]))
    if found is not None:
        return "nothing found"
    extra = prediction.extra or {}
    return json.dumps(extra[name], ensure_ascii=False)[:60] if name in extra else ""
