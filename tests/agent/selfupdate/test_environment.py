import subprocess

import pytest

from edgefleet_agent.decisions.installed_agents import BASE
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import Base
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.messages import Installed
from tests.support.agents import write_wheel
from tests.support.power import PowerCuts, unpack

RELEASE = Installed("1", BASE.target, "1" * 64)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "state/models/edgefleet-agent" / RELEASE.manifest).mkdir(parents=True)
    return tmp_path / "state"


def test_its_wheels_come_before_the_bases_packages(tmp_path, folder):
    wheels = [
        write_wheel(
            tmp_path,
            "edgefleet",
            "1",
            {},
            requires=["psutil>=99", "msgspec", "av; extra == 'camera'"],
        ),
        write_wheel(tmp_path, "psutil", "99", {"psutil-99.data/purelib/psutil.py": "mine = 7"}),
    ]
    (environment := Environment(folder, RELEASE, Base.here())).build(wheels)
    script = "import msgspec, psutil; print(psutil.mine)"
    assert subprocess.check_output([environment.python, "-c", script]) == b"7\n"
    assert environment.is_whole()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"requires": ["left-out>=2"]}, "needs left-out>=2, and this device has none"),
        ({"requires": ["msgspec<0.1"]}, "needs msgspec<0.1, and this device has 0"),
        ({"tag": "py3-none-manylinux_9_99_x86_64"}, "which this device cannot run"),
        ({"entry_points": {}}, "does not say how to start it"),
        ({"files": {"../outside.py": ""}}, "lies outside it"),
        ({"files": {"a": "", "a/b.py": ""}}, "not a sound wheel"),
    ],
)
def test_wheels_that_cannot_work_here_are_refused(tmp_path, folder, options, words):
    wheel = write_wheel(tmp_path, "edgefleet", "1", **{"files": {}} | options)
    environment = Environment(folder, RELEASE, Base.here())
    with pytest.raises(RejectedError, match=words):
        environment.build([wheel])
    assert not environment.is_whole()


def test_after_a_power_cut_a_sealed_environment_is_whole(tmp_path, folder, monkeypatch):
    wheel = write_wheel(tmp_path, "edgefleet", "1", {"edgefleet_agent/cli.py": "pass"})
    cuts, base = PowerCuts(folder, monkeypatch), Base.here()
    monkeypatch.setattr(
        cuts,
        "_list",
        lambda it, real=cuts._list: {
            name: entry for name, entry in real(it).items() if not (it / name).is_symlink()
        },
    )
    Environment(folder, RELEASE, base).build([wheel])
    cuts.close()
    sealed = [it for it in cuts.images if any(path.name == "seal.json" for path in it)]
    assert 0 < len(sealed) < len(cuts.images)
    for number, image in enumerate(sealed):
        assert Environment(unpack(image, tmp_path / str(number)), RELEASE, base).is_whole()
