"""A caller's bad input is no evidence against a good release."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import edgefleet
from edgefleet_agent.serving.wire import Infer
from edgefleet_common.errors import InputError
from tests.support.releases import BLACK, MODEL
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


def test_a_picture_on_which_both_releases_fail_is_no_evidence(site):
    agent = site.add(launch=ThreadWorker, heartbeat_seconds=0.2)
    for version in "12":
        site.deploy(version, fault="nan")
    for _ in range(5):
        with pytest.raises(InputError):
            agent.ask(BLACK)
    assert (agent.dispatcher.health().errors, agent.serves()) == (0, "2")


def _table_of_ids(folder, version, rows):
    table = np.random.default_rng(0).random((100, 4), np.float32)[:rows]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "id"], ["row"])],
        version,
        [helper.make_tensor_value_info("id", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("row", TensorProto.FLOAT, [1, 4])],
        [numpy_helper.from_array(table, "table")],
    )
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "ids.onnx")
    (spec := folder / "ids.toml").write_text(
        f'name = "{MODEL}"\nversion = "{version}"\nsource = "ids.onnx"\ntask = "tensor"\n'
    )
    edgefleet.build(spec, ["cpu"], folder / version)
    return folder / version


@pytest.mark.slow
def test_an_unknown_id_is_the_callers_fault_and_its_value_stays_on_the_device(
    site, tmp_path, monkeypatch
):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    agent = site.add(launch=ThreadWorker, heartbeat_seconds=0.2)

    def look_up(number):
        body = np.int64([number]).tobytes()
        return agent.dispatcher.ask(Infer(0, MODEL), body).installed.version

    for version, trial in (("1", 600), ("2", 600), ("3", 0)):
        site.client.publish(_table_of_ids(tmp_path, version, 100))
        site.roll_out(version, limits={"trial_seconds": trial, "trial_requests": 0})
        eventually(lambda trial=trial: trial or agent.status.phase == "steady")
        for _ in range(25):
            with pytest.raises(InputError, match="987654"):
                look_up(987654)
        assert (look_up(7), agent.dispatcher.health().errors) == (version, 0)

    site.client.publish(_table_of_ids(tmp_path, "4", 50))
    site.roll_out("4")
    assert [look_up(73) for _ in range(3)] == ["3"] * 3
    eventually(lambda: "rolled_back" in site.events())
    assert "987654" not in site.stored_text()
    assert "73" not in agent.status.failure.message
