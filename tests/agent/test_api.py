"""The local API of a real agent process."""

import gzip
import io
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image, ImageOps
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from edgefleet_agent.api.admission import MAX_BODY_BYTES
from tests.support.processes import AGENT, call, call_json
from tests.support.releases import BLUE, GREEN, MODEL, RED, SIDE, picture
from tests.support.waiting import eventually


@pytest.fixture
def agent(serving):
    return serving[1]


@pytest.fixture
def client(agent):
    with triton.InferenceServerClient(urlsplit(agent.url).netloc) as client:
        yield client


def _batch(*channels, **options):
    value = np.zeros((len(channels), 3, SIDE, SIDE), np.float32)
    value[range(len(channels)), channels] = 1
    return triton.InferInput("image", list(value.shape), "FP32").set_data_from_numpy(
        value, **options
    )


def _metric(agent, name, **labels):
    families = text_string_to_metric_families(agent.http.get(f"{agent.url}/metrics").text)
    samples = [
        it for family in families for it in family.samples if it.name == f"edgefleet_agent_{name}"
    ]
    return sum(it.value for it in samples if labels.items() <= it.labels.items())


def test_tritonclient_at_its_defaults(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [client.is_model_ready(*it) for it in ([MODEL], [MODEL, "1"], [MODEL, "2"], ["x"])] == [
        True,
        True,
        False,
        False,
    ]
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    described = client.get_model_metadata(MODEL)
    assert described["inputs"] == [
        {"name": "image", "datatype": "FP32", "shape": [-1, 3, SIDE, SIDE]}
    ]

    result = client.infer(MODEL, [_batch(2, 0, 1)], request_id="é")
    assert result.as_numpy("logits").argmax(axis=1).tolist() == [2, 0, 1]
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("é", "1")


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_json_and_binary_tensors_agree(client, binary_in, binary_out, compression):
    result = client.infer(
        MODEL,
        [_batch(1, binary_data=binary_in)],
        outputs=[triton.InferRequestedOutput("logits", binary_data=binary_out)],
        request_compression_algorithm=compression,
    )
    assert ("data" in result.get_output("logits")) != binary_out
    np.testing.assert_allclose(result.as_numpy("logits"), [[0, 20, 0]], atol=1e-3)


def test_a_body_of_raw_bytes(agent):
    reply = agent.http.post(
        f"{agent.url}/v2/models/{MODEL}/infer",
        content=np.ones((2, 3, SIDE, SIDE), np.float32).tobytes(),
        headers={"Inference-Header-Content-Length": "0"},
    )
    logits = np.frombuffer(
        reply.content[int(reply.headers["Inference-Header-Content-Length"]) :], "f4"
    )
    np.testing.assert_allclose(logits, [20] * 6, atol=1e-3)


def test_wrong_v2_requests_name_their_cause_and_are_not_the_models_errors(agent, client):
    good = {"name": "image", "datatype": "FP32", "shape": [1, 3, SIDE, SIDE], "data": [0.5] * 768}
    for change, cause in [
        ({"name": "x"}, "inputs are 'image'"),
        ({"datatype": "INT64"}, "whose datatype is FP32"),
        ({"shape": [3, SIDE, SIDE]}, "does not fit"),
        ({"shape": [2**30, 3, SIDE, SIDE]}, "does not fill"),
        ({"data": [[1], [2, 3]]}, "does not fill"),
        ({"data": ["a"] * 768}, "finite numbers"),
        ({"data": [1e300] * 768}, "cannot store"),
        ({"data": [3e38] * 768}, "too large to compute with"),
        ({"data": None}, "does not fill"),
        ({"shape": "big"}, "malformed"),
    ]:
        reply = agent.http.post(
            f"{agent.url}/v2/models/{MODEL}/infer", json={"inputs": [good | change]}
        )
        assert (reply.status_code, cause in reply.json()["error"]) == (400, True), reply.text
    with pytest.raises(InferenceServerException, match="outputs are 'logits'"):
        client.infer(MODEL, [_batch(0)], outputs=[triton.InferRequestedOutput("x")])
    with pytest.raises(InferenceServerException, match="at most 64"):
        client.infer(MODEL, [_batch(*[0] * 65)])
    assert _metric(agent, "errors_total") == 0


@pytest.mark.parametrize("pixel_format", ["rgb", "BGR", "i420", "yuyv"])
def test_raw_frames(agent, pixel_format):
    blue = np.full((48, 64, 3), (10, 20, 240), np.uint8)
    code = {
        "BGR": cv2.COLOR_RGB2BGR,
        "i420": cv2.COLOR_RGB2YUV_I420,
        "yuyv": cv2.COLOR_RGB2YUV_YUYV,
    }
    frame = cv2.cvtColor(blue, code[pixel_format]) if pixel_format in code else blue
    reply = agent.post(frame.tobytes(), params={"format": pixel_format, "width": 64, "height": 48})
    assert reply.json()["predictions"][0]["label"] == "blue"


def test_large_frames_that_come_together_each_get_their_own_answer(agent):
    colours = {"red": (240, 20, 10), "green": (10, 240, 20), "blue": (10, 20, 240)}
    asked = [(name, height) for height in (720, 720, 720, 800) for name in colours] * 2

    def answer(name, height):
        size = {"format": "rgb", "width": 640, "height": height}
        reply = agent.post(bytes(colours[name]) * 640 * height, params=size)
        return reply.json()["predictions"][0]["label"]

    for callers in (1, 4):
        with ThreadPoolExecutor(callers) as pool:
            assert list(pool.map(answer, *zip(*asked, strict=True))) == [it for it, _ in asked]


@pytest.mark.slow
def test_bad_input_gets_a_4xx_and_never_counts_against_the_model(agent):
    huge = io.BytesIO()
    Image.new("1", (20_000, 20_000)).save(huge, "PNG")
    frame = {"format": "rgb", "width": 2, "height": 2}
    for status, data, options in [
        (400, picture("red", (200, 200), "JPEG")[:700], {}),
        (400, b"", {}),
        (400, b"\x1f\x8b broken", {"headers": {"Content-Encoding": "gzip"}}),
        (400, bytes(11), {"params": frame}),
        (400, bytes(12), {"params": frame | {"width": 10**30}}),
        (400, bytes(12), {"params": frame | {"colour": "red"}}),
        (404, RED, {"model": "other"}),
        (413, huge.getvalue(), {}),
        (
            413,
            gzip.compress(bytes(MAX_BODY_BYTES + 1), 1),
            {"headers": {"Content-Encoding": "gzip"}},
        ),
    ] * 3:
        reply = agent.post(data, **options)
        assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True), (
            reply.text
        )
    assert (agent.serves(), _metric(agent, "errors_total")) == ("1", 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Palette images")
def test_awkward_files_give_the_answer_for_their_upright_colours(agent, test_data):
    for file in [
        it for it in (test_data / "images").rglob("*") if it.suffix in (".jpg", ".png", ".webp")
    ]:
        reply = agent.post(file.read_bytes())
        if file.name == "testorig12.jpg":  # 12 bits a sample.
            assert reply.status_code == 400
        elif not (image := Image.open(file)).mode.startswith("I"):
            pixels = ImageOps.exif_transpose(image).convert("RGB")
            size = {"format": "rgb", "width": pixels.width, "height": pixels.height}
            if len(raw := pixels.tobytes()) < MAX_BODY_BYTES:
                assert (
                    reply.json()["predictions"]
                    == agent.post(raw, params=size).json()["predictions"]
                ), file
        else:
            assert reply.status_code == 200


def test_a_caller_that_leaves_in_mid_request_frees_its_place(agent):
    address = urlsplit(agent.url)
    with socket.create_connection((address.hostname, address.port)) as link:
        link.sendall(
            f"POST /v1/models/{MODEL}/predict HTTP/1.1\r\nContent-Length: 99\r\n\r\nx".encode()
        )
        eventually(lambda: _metric(agent, "waiting") == 1)
    eventually(lambda: _metric(agent, "waiting") == 0)
    assert "Traceback" not in agent.log


def test_true_labels_reach_the_server_as_counts(serving):
    site, agent = serving

    def tell(prediction, label):
        return agent.http.post(
            f"{agent.url}/v1/models/{MODEL}/labels", json={"id": prediction, "label": label}
        )

    red, green, blue = (agent.post(it).json()["id"] for it in (RED, GREEN, BLUE))
    assert "Did you mean green" in tell(green, "gren").json()["error"]["message"]
    assert tell("made up", "red").status_code == 400
    verdicts = [
        tell(*it).json()["correct"]
        for it in [(red, " Red"), (red, "red"), (green, 1), (blue, "red")]
    ]
    assert verdicts == [True, True, True, False]
    eventually(
        lambda: (
            [(it["labelled"], it["correct"]) for it in site.client.device("one")["traffic"]]
            == [(3, 2)]
        )
    )


def test_prometheus_counts_each_stage(agent):
    in_all = _metric(agent, "requests_total", model=MODEL, version="1")
    before = _metric(agent, "outcomes_total", outcome="answered")
    agent.serves()
    assert _metric(agent, "requests_total") == in_all + 1
    for stage in ("total", "queue", "prepare", "model"):
        assert _metric(agent, "latency_seconds_bucket", stage=stage, le="16.384") == before + 1
    assert _metric(agent, "worker_memory_bytes", runtime="onnxruntime") > 10**7
    eventually(lambda: _metric(agent, "memory_free_bytes"))


@pytest.mark.slow
def test_a_benchmark_by_hand_and_at_the_servers_request(serving):
    site, agent = serving
    before = _metric(agent, "requests_total")
    (asked,) = site.client.benchmark_device("one")
    (own,) = call_json(AGENT, "bench", "--state", agent.folder)["models"]
    for result in (asked, own):
        assert (result["version"], result["runtime"]) == ("1", "onnxruntime")
        assert 0 < result["p50_ms"] <= result["p95_ms"]
    assert "a second" in call(AGENT, "bench", "--state", agent.folder).stdout
    assert _metric(agent, "requests_total") == before
