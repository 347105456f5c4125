"""A release with a plugin's step, made in milliseconds. `chains.py` has the builder make others."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from edgefleet_ota.formats import PROGRAM, feature_of
from edgefleet_ota.manifest import encode_manifest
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
    manifest = read_release(release := make_release(folder, version))["cpu"].manifest
    count = StepSpec("count", options={"on_black": on_black, "log": f"{folder}/ended"})
    cases = tuple(
        replace(it, predictions=(replace(it.predictions[0], extra={"input": 1}),))
        for it in manifest.known_answers.cases
    )
    manifest = replace(
        manifest,
        requires=(PROGRAM, feature_of(STEPS, count.kind)),
        steps=(StepSpec("model"), count),
        program_answers=replace(manifest.known_answers, cases=cases),
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    return release
