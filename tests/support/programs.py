"""Releases with steps."""

import shutil
from pathlib import Path

import msgspec

from edgefleet_ota.formats import PROGRAM, feature_of
from edgefleet_ota.manifest import File, Part, encode_manifest
from edgefleet_ota.release import read_release
from edgefleet_targets.programs import STEPS, StepSpec
from tests.support.plugins import register_plugin
from tests.support.releases import make_release


def step_plugin(folder):
    """The PYTHONPATH under which a process has the step `count`."""
    register_plugin(folder, "edgefleet.steps", count="count_step:Count")
    shutil.copy(Path(__file__).with_name("count_step.py"), folder)
    return str(folder)


def counting_release(folder, version, on_black=""):
    count = StepSpec("count", options={"on_black": on_black, "log": f"{folder}/ended"})
    return add_steps(make_release(folder, version), StepSpec("model"), count)


def add_steps(release, *steps, **parts):
    """Makes a program of the `cpu` artifact. Each part is the folder of another release."""
    manifest = read_release(release)["cpu"].manifest
    features = (feature_of(STEPS, step.kind) for step in steps)
    manifest = msgspec.structs.replace(
        manifest,
        requires=(*manifest.requires, PROGRAM, *features),
        parts={name: _as_part(release, name, folder) for name, folder in parts.items()},
        steps=steps,
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    return release


def _as_part(release, name, folder):
    shutil.copytree(folder, release / name, ignore=shutil.ignore_patterns("manifest.json"))
    manifest, replace = read_release(folder)["cpu"].manifest, msgspec.structs.replace

    def moved(file):
        return file and File(f"{name}/{file.path}", file.sha256, file.size)

    cases = tuple(replace(it, file=f"{name}/{it.file}") for it in manifest.known_answers.cases)
    return Part(
        pipeline=manifest.pipeline,
        model_files=tuple(map(moved, manifest.model_files)),
        labels=moved(manifest.labels),
        known_answer_files=tuple(map(moved, manifest.known_answer_files)),
        known_answers=replace(manifest.known_answers, cases=cases),
    )
