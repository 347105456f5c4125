"""Runs in another environment: RELEASE TARGET... Proves each artifact as a device would."""

import json
import platform
import sys
from pathlib import Path

from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release

release, results = Path(sys.argv[1]), {}
for target in sys.argv[2:]:
    artifact = read_release(release)[target]
    pipeline, execution = artifact.open(on_cpu=True, threads=1)
    check_known_answers(artifact.manifest.known_answers, pipeline, release)
    sample = (release / artifact.manifest.known_answers.cases[0].file).read_bytes()
    outputs = pipeline.outputs(pipeline.prepare(sample))
    results[target] = {
        "machine": platform.machine(),
        "version": execution.runtime_version,
        "stand_in": execution.stand_in,
        "output": next(iter(outputs.values())).ravel().tolist(),
    }
print(json.dumps(results))
