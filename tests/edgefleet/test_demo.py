"""The demo, from an installed copy of the project and another directory."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil
import pytest

from tests.builder.models import Graph
from tests.support.checkout import copy_checkout
from tests.support.processes import call
from tests.support.waiting import eventually


@pytest.fixture
def repository(tmp_path):
    copy_checkout(tmp_path / "repository")
    git = ["git", "-C", tmp_path / "repository", "-c", "user.name=test", "-c", "user.email="]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        call(git, *step)
    return tmp_path / "repository"


def _environment(tmp_path, *, borrow):
    venv.create(folder := tmp_path / "environment", symlinks=True)
    if borrow:  # A plain path brings the dependencies, but not the editable install among them.
        (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(
            sysconfig.get_path("purelib")
        )
    return folder / "bin", [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
    ]


def _look_at_the_dashboard(link):
    with httpx.Client(follow_redirects=True, trust_env=False) as browser:
        overview = browser.get(link)
        script = re.search(r'src="(\S+main.js)"', overview.text)[1]
        assert browser.get(overview.url.join(script)).is_success

        def requests():
            traffic = browser.get(overview.url.join("/api/v1/traffic")).json()
            return sum(it["requests"] for it in traffic if it["model"] == "resnet18")

        page = browser.get(overview.url.join("/devices/this-cpu")).text
        assert re.search(r"middle, per minute.*?<span>To the \w+</span> <b>[1-9]", page, re.S)
        before = requests()
        eventually(lambda: requests() > before + 5)


def _run_to_the_end_then_interrupt(command, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch), "EDGEFLEET_CACHE": str(tmp_path / "cache")}
    with (log := tmp_path / "log").open("w") as output:
        demo = subprocess.Popen(command, cwd=scratch, env=env, stdout=output, stderr=output)
    try:
        eventually(lambda: "curl" in log.read_text() or demo.poll() is not None, 800)
        assert demo.poll() is None, log.read_text()
        _look_at_the_dashboard(re.search(r"http\S+/login\S+", log.read_text())[0])
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    finally:
        demo.kill()
    assert len(family) >= 10  # The server and its broker, and four agents with a worker each.
    eventually(lambda: not any(map(psutil.Process.is_running, family)))
    assert list(scratch.glob("edgefleet*")) == []
    assert re.search(r'may not replace 1.0.0.*color = "rgb"', " ".join(log.read_text().split()))
    assert "not an accuracy test" in log.read_text()
    return log.read_text()


def _tiny_network():
    """Scores a picture's colours as the first 3 of 1,000 classes."""
    g = Graph()
    found = g.conv("mix", "image", np.eye(3)[..., None, None] - 1 / 3, np.full(3, 0.1))
    means = g.add("Flatten", "flat", g.add("GlobalAveragePool", "pool", found))
    g.add("Gemm", "logits", means, 20 * np.eye(1000, 3), 5 * np.eye(1000, 3).sum(1), transB=1)
    return g.model({"image": [1, 3, 32, 32]}, {"logits": [1, 1000]})


@pytest.mark.slow
def test_a_wheel_runs_the_demo_and_cleans_up_after_ctrl_c(repository, tmp_path):
    call([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository])
    commands, install = _environment(tmp_path, borrow=True)
    call(install, "--no-deps", "--ignore-installed", *tmp_path.glob("dist/*.whl"))
    where = call(
        [commands / "python", "-c", "import edgefleet_agent as it; print(it.__file__)"],
        cwd=tmp_path,
    )
    assert where.stdout.startswith(str(tmp_path / "environment"))
    onnx.save(_tiny_network(), model := tmp_path / "tiny.onnx")
    script = Path(__file__).with_name("small_demo.py")
    _run_to_the_end_then_interrupt([commands / "python", script, model], tmp_path)


@pytest.mark.slow
def test_an_install_from_git_with_the_newest_dependencies_runs_the_demo(repository, tmp_path):
    commands, install = _environment(tmp_path, borrow=False)
    call(install, f"edgefleet[all] @ git+file://localhost{repository}")  # Older pips need a host.
    said = _run_to_the_end_then_interrupt([commands / "edgefleet", "demo"], tmp_path)
    assert said.count("espresso") == 20
