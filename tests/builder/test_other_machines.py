"""Artifacts on the runtimes that devices really have."""

import pytest

from tests.builder.devices import error_against_this_machine, on_emulated_arm, on_old_runtimes


def test_arm_artifacts_give_their_known_answers_on_aarch64(require, classifier_release, tmp_path):
    release, _ = classifier_release
    results = on_emulated_arm(require, release, ["arm-cpu", "arm-litert"], tmp_path)
    assert [(r["machine"], r["stand_in"]) for r in results.values()] == [("aarch64", False)] * 2
    for target, result in results.items():
        assert error_against_this_machine(release, target, result) < 0.02


@pytest.mark.slow
def test_artifacts_run_on_the_oldest_supported_runtimes(
    require, classifier_release, sensor_release
):
    targets = ["cpu", "arm-cpu", "x86-cpu", "jetson", "nvidia-gpu", "arm-litert", "ethos-u65"]
    for release, _ in (classifier_release, sensor_release):
        results = on_old_runtimes(require, release, targets)
        assert [result["version"] for result in results.values()] == ["1.16.3"] * 5 + ["2.14.0"] * 2
        for target, result in results.items():
            assert error_against_this_machine(release, target, result) < 0.03
