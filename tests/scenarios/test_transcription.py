"""A Whisper model from its checkpoint to OpenAI's client, on a real agent."""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from select import select as readable

import av
import numpy as np
import openai
import pytest
from msgspec.structs import replace
from sqlmodel import select

import edgefleet
from edgefleet_agent.api.admission import MAX_BODY_BYTES
from edgefleet_agent.serving.wire import File
from edgefleet_builder.transcription import known
from edgefleet_builder.transcription.scoring import Errors
from edgefleet_server.devices.placement import Placer
from edgefleet_server.store.tables.devices import Device
from edgefleet_targets.sound.decoding import decode_sound
from tests.builder.environments import new_cache
from tests.support import speech
from tests.support.callers import Callers
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call
from tests.support.site import Site
from tests.support.speech import NAME, RATE, hearing_weights, silence, tone, wav, write_whisper
from tests.support.waiting import eventually

LOW = wav(tone("low"))
SECRET = "Quokka-7731"


class Fleet:
    """A site with one agent process."""

    def __init__(self, folder):
        self.folder, self.site = folder, Site(folder)
        self.agent = AgentProcess(self.site.enrol("one").folder).start()
        self.client = openai.OpenAI(base_url=f"{self.agent.url}/v1", api_key="none")

    def close(self):
        self.agent.kill_family()
        self.site.close()

    def publish(self, version, **changes):
        spec = speech.tone_project(self.folder, version, **changes)
        edgefleet.build(spec, ["x86-cpu"], self.folder / version)
        self.site.client.publish(self.folder / version)

    def ask(self, sound=LOW, **options):
        return self.client.audio.transcriptions.create(**{"model": NAME, "file": sound} | options)


def _open(folder):
    with pytest.MonkeyPatch.context() as patch, closing(Fleet(folder)) as fleet:
        speech.without_frameworks(patch, folder)
        fleet.publish("1")
        fleet.site.await_online("one")
        assert fleet.site.roll_out("1", model=NAME)["state"] == "completed"
        yield fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    yield from _open(tmp_path_factory.mktemp("transcription"))


@pytest.fixture
def own_fleet(tmp_path):
    yield from _open(tmp_path)


def encoded(samples, container, codec):
    with av.open(file := io.BytesIO(), "w", container) as out:
        stream = out.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_it_takes_a_language_a_prompt_and_the_usual_formats(fleet):
    assert (fleet.ask().text, fleet.ask().usage.seconds) == ("low", 1)
    assert (
        fleet.ask(language="de-AT").text == fleet.ask(prompt="hoch", temperature=0.2).text == "tief"
    )
    assert fleet.ask(prompt="<|de|> " * 1000).text == "low"
    formats = {"mp3": "mp3", "flac": "flac", "mp4": "aac", "webm": "libopus", "ogg": "libopus"}
    assert {fleet.ask(encoded(tone("high"), *it)).text for it in formats.items()} == {"high"}
    assert fleet.agent.post(LOW, NAME).json()["text"] == "low"
    assert [it.id for it in fleet.client.models.list()] == [NAME]


def test_a_long_sound_comes_back_in_each_format_with_its_times(fleet):
    sound = wav(tone("low"), silence(29.1), tone("high"), silence(40), tone("middle"))
    whole = fleet.ask(sound, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (whole.text, whole.language, whole.duration) == ("low high middle", "en", 70.9)
    assert [it.start for it in whole.segments] == pytest.approx([0, 29.7, 70.3], abs=0.7)
    assert fleet.ask(response_format="text") == "low\n"
    # The made-up model always says 0.6 s, which here includes the lead-in of a short clip.
    assert fleet.ask(response_format="srt") == "1\n00:00:00,000 --> 00:00:00,350\nlow\n\n"
    assert fleet.ask(response_format="vtt") == "WEBVTT\n\n00:00:00.000 --> 00:00:00.350\nlow\n\n"
    assert list(fleet.ask(stream=True))[-1].text == "low"


def test_what_follows_the_models_early_end_is_heard_too(fleet):
    assert (
        fleet.ask(wav(tone("low"), silence(3), 0.3 * tone("high"), silence(1))).text == "low high"
    )


def test_silence_and_hum_have_no_words(fleet):
    hum = np.sin(2 * np.pi * 410 * np.arange(35 * RATE) / RATE).astype(np.float32) / 2
    assert (fleet.ask(wav(silence(0.5))).text, fleet.ask(wav(hum)).text) == ("", "")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "other"}, 404, "no model"),
        ({"sound": b"no sound"}, 400, "This is not one"),
        ({"sound": b""}, 400, "not empty"),
        ({"language": "Klingon"}, 400, "Give one of: de, en"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"temperature": 7}, 400, "temperature"),
        ({"prompt": "x" * 10_001}, 400, "prompt"),
        ({"timestamp_granularities": ["word"]}, 400, "not for each word"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(fleet, options, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        fleet.ask(**options)
    assert caught.value.status_code == status


def test_a_damaged_form_is_refused(fleet):
    http, url = fleet.agent.http, f"{fleet.agent.url}/v1/audio/transcriptions"
    request = http.build_request("POST", url, data={"model": NAME}, files={"file": LOW})
    body, kind = request.read(), {"content-type": request.headers["content-type"]}
    assert http.post(url, content=body, headers=kind).json()["text"] == "low"
    replies = [http.post(url, content=body[:it], headers=kind) for it in (5, 50, 99, 999, -5)]
    replies += [http.post(url, content=LOW), http.post(url, files={"file": LOW})]
    assert {(it.status_code, it.json()["error"]["code"]) for it in replies} == {(400, "bad_input")}


@pytest.mark.slow
def test_a_long_sound_stalls_nothing_and_a_caller_who_leaves_frees_the_model(fleet):
    (worker,) = fleet.agent.workers()
    fleet.site.deploy("1")
    sound, start = wav(*[tone("low"), silence(9.4)] * 59), sum(worker.cpu_times()[:2])
    assert len(fleet.ask(sound).text.split()) > 19
    whole = sum(worker.cpu_times()[:2]) - start
    worker.suspend()
    try:
        with pytest.raises(openai.APITimeoutError):
            fleet.client.with_options(max_retries=0).audio.transcriptions.create(
                model=NAME, file=sound, timeout=1
            )
        seen = fleet.site.client.device("one")["last_seen"]
        assert fleet.agent.serves() == "1"
        eventually(lambda: fleet.site.client.device("one")["last_seen"] != seen)
    finally:
        worker.resume()
    assert fleet.ask().text == "low"
    assert sum(worker.cpu_times()[:2]) - start < 1.7 * whole


@pytest.mark.slow
def test_sound_that_waits_for_one_model_takes_no_room_from_another(own_fleet):
    fleet, url = own_fleet, own_fleet.agent.url
    (worker,), client = fleet.agent.workers(), fleet.client.with_options(max_retries=0)
    fleet.publish("2", name="other")
    assert fleet.site.roll_out("2", model="other")["state"] == "completed"
    create, large = client.audio.transcriptions.create, bytes(MAX_BODY_BYTES - 1000)
    worker.suspend()
    with ThreadPoolExecutor() as pool:
        pool.submit(create, model=NAME, file=large)
        try:
            waiting = f'edgefleet_agent_waiting{{model="{NAME}"}} 1.0'
            eventually(lambda: waiting in fleet.agent.http.get(f"{url}/metrics").text)
            with Callers(fleet.agent).stall(NAME, MAX_BODY_BYTES, len(large)) as more:
                time.sleep(0.3)  # For the agent to read its last pieces.
                assert create(model="other", file=LOW).text == "low"
                assert readable([more], [], [], 0)[0] == []  # Nor was that ended for it.
        finally:
            worker.resume()


@pytest.mark.slow
def test_only_figures_leave_the_device(fleet):
    client = fleet.site.client
    client.start_capture(NAME, rules={"random": 1})
    eventually(
        lambda: fleet.ask(prompt=SECRET) and "never kept" in json.dumps(client.capture(NAME))
    )
    truth = {"id": fleet.ask(wav(tone("middle"))).id, "truth": f"Middle {SECRET}"}
    told = fleet.agent.http.post(f"{fleet.agent.url}/v1/models/{NAME}/labels", json=truth).json()
    assert (told["score"], told["kept"]) == (0.3333, False)
    eventually(lambda: any(it["labelled"] for it in client.report() if it["model"] == NAME))
    stored = b"".join(it.read_bytes() for it in fleet.agent.folder.rglob("*") if it.is_file())
    assert SECRET not in fleet.site.stored_text() + fleet.agent.log + stored.decode("latin-1")
    assert LOW[100:400] not in stored


def test_an_agent_that_is_older_or_lacks_the_extras_is_sent_none(fleet):
    with fleet.site.server.fleet.write() as work:
        device = work.db.exec(select(Device)).one()
        hello, reasons = device.hello, []
        for features in (("task:classification",), ("task:transcription",), hello.features):
            device.hello = replace(hello, features=features)
            placed = Placer(work, NAME, "1").place(device)
            reasons.append("" if placed.choices else placed.why_not)
    assert "newer agent" in reasons[0]
    assert ("extras `audio` and `text`" in reasons[1], reasons[2]) == (True, "")


@pytest.mark.slow
def test_run_prints_the_text(fleet):
    clip, drawing = fleet.folder / "clips/low/0.5.wav", fleet.folder / "drawn.png"
    assert call(OPERATOR, "run", fleet.folder / "1", clip, "--draw", drawing).stdout == "low\n"
    assert drawing.stat().st_size > 1000
    assert edgefleet.Pipeline.open(fleet.folder / "1").transcribe(LOW, language="de").text == "tief"


@pytest.mark.slow
def test_quick_tokens_and_silences_do_not_make_its_encoder_seem_late(fleet):
    agent = fleet.site.add("two")
    assert fleet.site.roll_out("1", model=NAME)["state"] == "completed"
    dispatcher = agent.device.dispatchers.get(NAME)
    for sound in [LOW, wav(silence(1))] * 10:
        dispatcher.ask(File(), sound)
    assert dispatcher.usual_seconds == dispatcher.active.worker.loaded.usual_seconds > 0


@pytest.mark.slow
def test_a_fine_tune_travels_as_a_delta_and_rolls_back(own_fleet):
    fleet, weights = own_fleet, hearing_weights()
    weights["decoder.layers.0.fc1.weight"] *= 1.1
    write_whisper(fleet.folder / "tuned", weights)
    fleet.publish("2", source="tuned")
    rollout = fleet.site.roll_out("2", model=NAME)
    assert (rollout["state"], fleet.ask().version) == ("completed", "2")
    decoder = (fleet.folder / "2/x86-cpu/decoder.onnx").stat().st_size
    assert fleet.site.member(rollout)["bytes_received"] < decoder / 5
    assert fleet.site.steer(rollout, "rollback")["state"] == "rolled-back"
    assert fleet.ask().version == "1"


@pytest.mark.slow
def test_a_first_wave_shadows_live_speech_and_refuses_other_words(own_fleet):
    fleet, done = own_fleet, threading.Event()
    write_whisper(fleet.folder / "tuned", hearing_weights(seed=1))
    fleet.publish("2", source="tuned")
    write_whisper(fleet.folder / "other", hearing_weights(("middle", "high", "low")))
    fleet.publish("3", source="other", checks={"accept": ["low-score"]})

    def traffic():
        while not done.wait(0.01):
            word = list(speech.PITCHES)[time.monotonic_ns() // 1000 % 3]
            assert fleet.ask(wav(tone(word))).text == word

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(traffic)
        try:
            good, bad = (fleet.site.roll_out(it, model=NAME, min_samples=30) for it in "23")
        finally:
            done.set()
    asking.result()
    assert (good["state"], bad["state"], fleet.ask().version) == ("completed", "halted", "2")


@pytest.mark.heavy
def test_whisper_goes_from_its_name_to_an_offline_agent(tmp_path, test_data, monkeypatch, daemons):
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path))
    spec, release = tmp_path / "model.toml", tmp_path / "release"
    call(OPERATOR, "init", speech.WHISPER, "--data", test_data / "audio/speech.wav", "--out", spec)
    report = edgefleet.build(spec, ["x86-cpu"], release)
    assert report.artifacts[0].bytes < 0.4 * report.reference.bytes
    with closing(Site(tmp_path)) as site:
        agent = daemons(AgentProcess(site.enrol("one").folder))
        site.client.publish(release)
        site.client.export(f"{report.name}:1.0.0", tmp_path / "whisper.bundle")
    call(AGENT, "install", tmp_path / "whisper.bundle", "--state", agent.folder)
    client = openai.OpenAI(base_url=f"{agent.start().url}/v1", api_key="none")

    def ask(sound, **options):
        return client.audio.transcriptions.create(model=report.name, file=sound, **options).text

    assert "home late tomorrow" in ask(test_data / "audio/speech.wav")
    before = "Send a text to Myke. Call Myke."  # It takes a prompt for what was said already.
    assert ask(test_data / "audio/speech.wav", prompt=before) == "I'll be home late tomorrow."
    sentences = [decode_sound((known.FOLDER / it).read_bytes(), RATE).samples for it in known.SAID]
    heard = ask(encoded(np.concatenate(sentences * 5), "mp3", "mp3"))
    assert Errors.of([" ".join([*known.SAID.values()] * 5)], [heard]).rate < 3
    quieter = ask(wav(sentences[0], silence(2), 0.02 * sentences[1]))
    assert ("door" in quieter, "Friday" in quieter) == (True, True)
    hiss = np.random.default_rng(1).normal(0, 0.003, 5 * RATE).astype(np.float32)
    assert {ask(wav(*it)) for it in ([silence(40)], [hiss], [hiss, tone("middle"), hiss])} == {""}
