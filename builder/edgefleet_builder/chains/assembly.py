"""Joins the artifacts of a program's models into one, with its steps and its Python files."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from edgefleet_builder.chains import Chain
from edgefleet_builder.chains.known_answers import ProgramCases
from edgefleet_builder.report import Measure
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_ota.formats import CODE, PROGRAM, digest_of, feature_of
from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers
from edgefleet_ota.manifest import File, Manifest, Part, encode_manifest
from edgefleet_ota.release import Artifact, describe_file
from edgefleet_targets.profiles import Target
from edgefleet_targets.programs import MAIN, STEPS


def write_program(
    chain: Chain,
    built: Mapping[str, Artifact],
    target: Target,
    known: ProgramCases,
    result: tuple[Measure, RecordedAnswers | None],
    release: Path,
) -> Manifest:
    """Writes `release/TARGET/`. The main model's files lie where a lone model's would."""
    main, (measure, recorded), steps = built[MAIN].manifest, result, chain.program.steps

    def add(name: str, content: bytes) -> File:
        (path := release / target.name / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return describe_file(release, f"{target.name}/{name}")

    folder = shutil.copytree(built[MAIN].release / target.name, release / target.name)
    (folder / "answers.json").unlink(missing_ok=True)
    inputs = [add(f"known/{_file_name(main, it)}", it) for it, _ in known.cases]
    cases = (KnownAnswer(a.path, tuple(b)) for a, (_, b) in zip(inputs, known.cases, strict=True))
    features = (
        *(it for part in built.values() for it in part.manifest.requires),
        PROGRAM,
        *(feature_of(STEPS, it.kind) for it in steps),
        *[CODE] * bool(chain.code),
    )
    manifest = replace(
        main,
        requires=tuple(dict.fromkeys(features)),
        target=target,
        precision=precision_of(built),
        parts={name: _add_part(name, it, release) for name, it in built.items() if name != MAIN},
        steps=tuple(steps),
        code=tuple(add(f"code/{name}", path.read_bytes()) for name, path in chain.code.items()),
        known_answer_files=tuple(dict.fromkeys((*main.known_answer_files, *inputs))),
        program_answers=KnownAnswers(
            tuple(cases), known.max_distance, known.max_mean_distance, main.known_answers.synthetic
        ),
        scores=replace(
            main.scores,
            metric=measure.metric,
            score=measure.score,
            reference=measure.reference,
            samples=measure.samples,
            labelled=measure.labelled,
        ),
        recorded_answers=add("answers.json", msgspec.json.encode(recorded))
        if recorded and chain.whole.keeps_answers
        else None,
        data=chain.whole.data_used,
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    return manifest


def precision_of(built: Mapping[str, Artifact]) -> Literal["int8", "mixed", "fp16", "fp32"]:
    """Placement reads it, so a program with any INT8 in it must say so."""
    found = {it.manifest.precision for it in built.values()}
    return found.pop() if len(found) == 1 else "mixed" if found & {"int8", "mixed"} else "fp16"


def _file_name(main: Manifest, content: bytes) -> str:
    picture = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    suffix = picture if main.pipeline.image else Path(main.known_answer_files[0].path).suffix
    return digest_of(content)[:12] + suffix


def _add_part(name: str, artifact: Artifact, release: Path) -> Part:
    """Copies a lone model's artifact into a folder of the program's."""
    own, target = artifact.manifest, artifact.manifest.target.name
    folder = f"{target}/part-{name}"
    shutil.copytree(artifact.release / target, release / folder)
    (release / folder / "manifest.json").unlink()

    def moved(value: Any) -> Any:
        match value:
            case File():
                path = folder + value.path.removeprefix(target)
                return replace(value, path=path, tensor_map=moved(value.tensor_map))
            case KnownAnswer():
                return replace(value, file=folder + value.file.removeprefix(target))
            case KnownAnswers():
                return replace(value, cases=moved(value.cases))
            case tuple():
                return tuple(map(moved, value))
        return value

    return Part(**{key: moved(getattr(own, key)) for key in Part.__struct_fields__})
