"""Builds on real Ray nodes that cannot see the project's files."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from edgefleet_builder import build
from edgefleet_builder.cluster.packed_job import pack, unpack
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError
from tests.builder import real_models
from tests.builder.models import classifier_project, sensor_project
from tests.builder.ray_cluster import HEAD, TOKEN, RayCluster
from tests.builder.test_release import contents
from tests.support.chains import CROP, chain_project
from tests.support.processes import OPERATOR, call
from tests.support.waiting import eventually

CLIENT = f"ray://{HEAD}:10001"


@pytest.fixture
def head(tmp_path, require):
    with closing(RayCluster(hidden=tmp_path)) as cluster:
        require(cluster.is_isolated, "the right to make namespaces, and iproute2")
        cluster.start_head()
        yield cluster


@pytest.fixture
def cluster(head):
    head.start_worker("first", "kind=large")
    return head


def build_on(cluster, address, spec, *words, status=0, env=TOKEN):
    out = spec.with_name("spread")
    command = ["build", spec, "--out", out, "--ray", address, "--json", *words]
    return json.loads(call([*cluster.inside, *OPERATOR], *command, status=status, env=env).stdout)


def nodes(report):
    return {it["target"]: it["notes"][-1].split()[-2] for it in report["artifacts"]}


def test_a_node_gives_the_same_bytes(head, classifier_release, tmp_path):
    report = build_on(head, f"{HEAD}:6379", classifier_project(tmp_path), "--target", "cpu")
    assert nodes(report) == {"cpu": "head"}
    local = contents(classifier_release[0])
    assert contents(tmp_path / "spread") == {
        path: digest for path, digest in local.items() if path.startswith("cpu/")
    }


@pytest.mark.slow
def test_a_node_builds_each_model_of_a_chain(head, tmp_path):
    spec = chain_project(tmp_path, {"kind": "tile"}, CROP)
    report = build_on(head, f"{HEAD}:6379", spec, "--target", "cpu")
    assert [nodes(it) for it in report["parts"].values()] == [{"cpu": "head"}] * 2
    build(spec, "cpu", tmp_path / "local")
    assert contents(tmp_path / "spread") == contents(tmp_path / "local")


@pytest.mark.slow
def test_a_cluster_places_targets_survives_a_lost_node_and_gives_the_same_bytes(
    cluster, classifier_release, tmp_path
):
    spec, targets = classifier_project(tmp_path), ("arm-cpu", "cpu")
    words = ["--target", *targets, "--place", "arm-cpu:kind=large"]
    with ThreadPoolExecutor() as threads:
        building = threads.submit(build_on, cluster, CLIENT, spec, *words)
        eventually(lambda: cluster.is_building("first", "arm-cpu") or building.done(), 120)
        cluster.kill("first")
        cluster.start_worker("second", "kind=large")
    assert nodes(building.result())["arm-cpu"] == "second"
    local = contents(classifier_release[0])
    assert contents(tmp_path / "spread") == {
        path: digest for path, digest in local.items() if path.split("/")[0] in targets
    }

    refusal = build_on(cluster, CLIENT, spec, "-t", "cpu", "--place", "cpu:kind=huge", status=2)
    assert "No node of the cluster has a CPU and kind=huge" in refusal["error"]["message"]
    wrong = TOKEN | {"RAY_AUTH_TOKEN": "f" * 64}
    refusal = build_on(cluster, CLIENT, spec, "-t", "cpu", status=1, env=wrong)
    assert "token" in refusal["error"]["message"]


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_real_model_is_spread_from_one_of_the_nodes(cluster, test_data, tmp_path):
    spec, targets = real_models.resnet18(test_data, tmp_path), ("x86-cpu", "intel-npu")
    report = build_on(cluster, f"{HEAD}:6379", spec, "--target", *targets)
    assert set(nodes(report).values()) == {"head", "first"}
    build(spec, targets, tmp_path / "local")
    assert contents(tmp_path / "spread") == contents(tmp_path / "local")


def test_arrays_and_their_labels_travel_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("edgefleet_builder.cluster.packed_job.PIECE_BYTES", 500)
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    job, pieces = open_job(sensor_project(tmp_path), tmp_path / "here", Progress()), []
    packed = pack(job, lambda piece: pieces.append(piece) or len(pieces) - 1)
    arrived = unpack(packed, pieces.__getitem__, tmp_path / "there")
    assert len(pieces) > 10
    assert [it.digest for it in (arrived.source, arrived.calibration, arrived.evaluation)] == [
        it.digest for it in (job.source, job.calibration, job.evaluation)
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ray": "local"}, "not a Ray address"),
        ({"ray": "http://127.0.0.1:8265"}, "not a Ray address"),
        ({"place": {"cpu": {"a": "b"}}}, "needs a cluster"),
        ({"ray": "127.0.0.1:1", "place": {"jetson": {}}}, "not among the targets"),
    ],
)
def test_a_wrong_address_or_place_is_named(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        build(classifier_project(tmp_path), ["cpu"], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
