"""A language model from its file to OpenAI's client, on a real agent and a real llama.cpp."""

import json
import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cache
from itertools import accumulate
from typing import Literal

import openai
import psutil
import pydantic
import pytest
from msgspec.structs import replace
from sqlmodel import select

import edgefleet
from edgefleet_agent.serving.chat import answer_chat
from edgefleet_agent.serving.lanes import with_lanes
from edgefleet_agent.serving.wire import Chat, Load, Probe
from edgefleet_agent.serving.worker import Caller, CrashedError, ProcessWorker
from edgefleet_ota.release import read_release
from edgefleet_server.devices.placement import Placer
from edgefleet_server.store.tables.devices import Device
from edgefleet_targets.programs import Stream
from edgefleet_targets.runtimes.llama_cpp.programs import FOLDER_VARIABLE, SERVER, find_program
from tests.builder.environments import new_cache
from tests.support import language
from tests.support.browser import WIDE, barriers, press
from tests.support.language import ANSWER, END, NAME, chat_spec, write_gguf
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json
from tests.support.site import Site
from tests.support.waiting import eventually

SECRET = "Quokka-7731"
ENDLESS = {"logit_bias": {"1": -100}, "temperature": 1.5}
CONTEXT = 16_384
CIRCULAR = {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}, "$ref": "#/$defs/a"}


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


class Fleet:
    """A site with one agent process, and a made-up generator's files."""

    def __init__(self, folder):
        self.folder, self.site = folder, Site(folder)
        self.agent = AgentProcess(self.site.enrol("one").folder)
        write_gguf(folder / "model.gguf")

    def start(self, *options):
        self.agent.start(*options)
        self.client = openai.OpenAI(base_url=f"{self.agent.url}/v1", api_key="none")

    def close(self):
        self.agent.kill_family()
        self.site.close()

    def publish(self, version, source="model.gguf", **settings):
        settings = {"context": CONTEXT, "concurrency": 2} | settings
        spec = chat_spec(self.folder, version, source, generation=settings)
        edgefleet.build(spec, ["x86-cpu"], out := self.folder / f"r{version}")
        self.site.client.publish(out)
        return out

    def deploy(self, version, **settings):
        self.publish(version, **settings)
        eventually(lambda: "llama.cpp" in json.dumps(self.site.client.device("one")))
        rollout = self.site.roll_out(version, model=NAME)
        assert rollout["state"] == "completed", rollout
        return rollout

    def ask(self, text="Report", **options):
        messages = [{"role": "user", "content": text}]
        given = {"model": NAME, "messages": messages, "temperature": 0} | options
        return self.client.chat.completions.create(**given)

    def servers(self):
        return [it for worker in self.agent.workers() for it in worker.children()]


def _open(folder, require, *options):
    with pytest.MonkeyPatch.context() as patch:
        language.use_llama_cpp(require, patch)
        patch.setenv("EDGEFLEET_CACHE", str(folder / "cache"))
        with closing(Fleet(folder)) as fleet:
            fleet.start(*options)
            fleet.deploy("1")
            yield fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, require):
    yield from _open(tmp_path_factory.mktemp("generation"), require)


@pytest.fixture
def own_fleet(tmp_path, require):
    yield from _open(tmp_path, require)


def test_it_answers_whole_and_as_a_stream(fleet):
    whole = fleet.ask()
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWER, "stop")
    *chunks, last = fleet.ask(stream=True, stream_options={"include_usage": True})
    assert "".join(it.choices[0].delta.content or "" for it in chunks) == ANSWER
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert last.usage.total_tokens == whole.usage.total_tokens > whole.usage.prompt_tokens
    assert [it.id for it in fleet.client.models.list()] == [NAME]


def test_limits_stops_seeds_and_schemas(fleet):
    def text(**options):
        choice = fleet.ask(**options).choices[0]
        return choice.message.content, choice.finish_reason

    assert text(stop=[" smooth"]) == ("Every pump runs", "stop")
    assert text(stop=["runs", " runs", "pump ran"]) == ("Every pump", "stop")
    assert text(stop="today; and") == (ANSWER, "stop")
    short, reason = text(max_completion_tokens=2)
    assert text(max_tokens=2, stop=ANSWER) == (short, "length")
    assert (ANSWER.startswith(short), short != ANSWER, reason) == (True, True, "length")
    first, again, other = (text(seed=it, max_tokens=40, **ENDLESS) for it in (-7, -7, 8))
    assert first == again != other
    shape = {"type": "object", "properties": {"state": {"enum": ["on", "off"]}}}
    shape |= {"required": ["state"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "pump", "schema": shape}}
    assert json.loads(text(response_format=wanted)[0]) in ({"state": "on"}, {"state": "off"})
    digits = in_schema({"type": "string", "pattern": r"^\d\s[\w\-]\.$"})
    assert re.fullmatch(r"\d\s[\w\-]\.", json.loads(text(**digits)[0]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"text": "x " * CONTEXT}, "context_length_exceeded", "context is 16,384 tokens"),
        ({"messages": []}, "bad_input", "messages"),
        ({"n": 2}, "bad_input", "n must be 1"),
        ({"tools": [{"type": "function"}]}, "bad_input", "no tools"),
        (in_schema({"type": "?"}), "bad_input", "refuses the request"),
        (in_schema({"type": "string", "pattern": r"^\S+$"}), "bad_input", "cannot keep to"),
        (in_schema(CIRCULAR), "bad_input", "llama.cpp"),
        (in_schema({"type": "string", "pattern": "^*$"}), "bad_input", "not valid"),
        (in_schema({"items": {"type": "number", "minimum": 5}}), "bad_input", "only for an int"),
        (in_schema({"properties": {"not": {"uniqueItems": True}}}), "bad_input", "uniqueItems"),
        (in_schema({"type": "integer", "minimum": 5, "maximum": 1}), "bad_input", "Nothing fits"),
    ],
)
def test_a_bad_chat_is_refused_with_its_reason(fleet, options, code, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        fleet.ask(stream=stream, **options)
    assert caught.value.code == code


@pytest.mark.parametrize("marker", language.MARKERS)
def test_a_marker_in_a_message_is_text(fleet, marker):
    assert fleet.ask(marker).usage.prompt_tokens > fleet.ask("a").usage.prompt_tokens + 3


def test_a_chat_that_a_shadow_wants_has_its_true_figures(fleet):
    """Or the gates would hold a new release against first tokens that seemed to cost nothing."""
    program, _ = read_release(fleet.folder / "r1")["x86-cpu"].open_program(on_cpu=True)
    ours, theirs = socket.socketpair()
    messages = [{"role": "user", "content": language.text(9, 30)}]
    body = memoryview(json.dumps({"messages": messages, "max_tokens": 2}).encode())
    with ours, theirs, closing(program.main.server):
        chat = Chat(with_predictions=True)
        answer, _ = answer_chat(program.main, chat, body, ours, Stream(), nullcontext)
        alone = program.main.predict(body)
    assert json.loads(answer.predictions)[0]["label"] == alone[0].label
    assert (answer.usage.prompt_tokens > 300, answer.usage.cached_tokens) == (True, 0)


def test_a_shared_prefix_is_computed_once_whatever_comes_between(fleet):
    start = language.text(5, 30)
    first = fleet.ask(f"{start} one").usage
    fleet.ask("Something else")
    fleet.agent.post(None, NAME, json={"messages": [{"role": "user", "content": "a"}]})
    second = fleet.ask(f"{start} two").usage
    assert first.prompt_tokens_details.cached_tokens < 9
    assert second.prompt_tokens_details.cached_tokens > second.prompt_tokens - 9 > 300


def test_two_are_answered_at_once_and_one_who_leaves_frees_its_place(fleet):
    streams = [fleet.ask(stream=True, **ENDLESS) for _ in range(2)]
    assert all(next(it).choices[0].delta.content for it in streams)
    for it in streams:
        it.close()
    assert fleet.ask().choices[0].message.content == ANSWER
    metrics = f"{fleet.agent.url}/metrics"
    eventually(
        lambda: (
            'ending="cancelled",model="chat",target="x86-cpu",version="1"} 2'
            in fleet.agent.http.get(metrics).text
        )
    )


@pytest.mark.slow
def test_figures_reach_the_report_and_no_text_leaves(fleet):
    client = fleet.site.client
    client.start_capture(NAME, rules={"random": 1})
    eventually(lambda: fleet.ask(SECRET) and "never kept" in json.dumps(client.capture(NAME)))
    before = fleet.ask(SECRET).usage
    with pytest.raises(openai.BadRequestError):
        fleet.ask(SECRET * CONTEXT)

    def row():
        return client.report(per_device_hour={"*": 1})[0]

    eventually(lambda: (row()["tokens"] or 0) >= before.completion_tokens)
    eventually(lambda: row()["cost_per_1000_tokens"])
    assert min(row()[it] for it in ("prompt_tokens", "first_token_ms", "tokens_per_second")) > 0
    stored = b"".join(it.read_bytes() for it in fleet.agent.folder.rglob("*") if it.is_file())
    assert SECRET not in fleet.site.stored_text() + fleet.agent.log + stored.decode("latin-1")


def test_a_loop_counts_as_one_even_if_its_caller_leaves(fleet):
    with fleet.ask(stream=True, logit_bias={"50": 100}) as stream:
        assert any(
            count > 40 for count in accumulate(len(it.choices[0].delta.content) for it in stream)
        )
    eventually(
        lambda: 'ending="repeating"' in fleet.agent.http.get(f"{fleet.agent.url}/metrics").text
    )


@pytest.fixture
def worker(fleet):
    load = Load(str(fleet.folder / "r1"), "x86-cpu", True, 1, True, False)
    yield (made := with_lanes(ProcessWorker(load, 120, lambda: None)))
    made.stop()


@pytest.mark.slow
def test_a_probe_that_waits_behind_a_long_prompt_is_no_hang(worker):
    prompt = json.dumps({"messages": [{"role": "user", "content": language.text(3, 1200)}]})
    begun, advances = threading.Event(), []
    with ThreadPoolExecutor() as pool:
        caller = Caller(on_advance=begun.set, is_gone=lambda: len(advances) > 2)
        pool.submit(worker.ask, Chat(), prompt.encode(), 60, caller)
        assert begun.wait(60)
        worker.ask(Probe(), b"", 60, Caller(on_advance=lambda: advances.append(True)))
    assert advances


@pytest.mark.slow
def test_a_crash_in_a_prompt_counts_against_the_model_even_with_a_schema(worker):
    short, body = (
        json.dumps(
            {"messages": [{"role": "user", "content": it}], "max_tokens": 1} | in_schema({})
        ).encode()
        for it in ("a", language.text(3, 1200))
    )
    worker.ask(Chat(), short, 60)
    caller = Caller(on_advance=cache(psutil.Process(worker.loaded.runtime_process).kill))
    with pytest.raises(CrashedError):
        worker.ask(Chat(), body, 60, caller)


@pytest.mark.slow
def test_run_answers_a_file(fleet):
    (file := fleet.folder / "question.txt").write_text("Report\n")
    assert call(OPERATOR, "run", fleet.folder / "r1", file).stdout == f"{ANSWER}\n"


@pytest.mark.slow
def test_an_answer_finishes_on_its_release_and_a_new_prompt_travels_alone(own_fleet):
    fleet, versions = own_fleet, set()
    fleet.publish("2", system="Be brief.")
    stream = fleet.ask(stream=True, max_tokens=3000, **ENDLESS)
    (server,) = fleet.servers()
    rollout = fleet.site.start_rollout("2", model=NAME, limits={"trial_seconds": 0})
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(list, stream)
        while not chunks.done() and "2" not in versions:  # Slows it down, but lets it advance.
            server.suspend()
            time.sleep(0.3)
            server.resume()
            time.sleep(0.005)
            versions.add(fleet.client.models.retrieve(NAME).version)
    assert versions == {"1", "2"}
    assert {it.version for it in chunks.result()} == {"1"}
    assert chunks.result()[-1].choices[0].finish_reason == "length"
    assert fleet.site.wait(rollout)["state"] == "completed"
    manifest = (fleet.folder / "r2/x86-cpu/manifest.json").stat().st_size
    assert fleet.site.member(rollout)["bytes_received"] < manifest + 20_000
    assert fleet.site.steer(rollout, "rollback")["state"] == "rolled-back"
    assert fleet.ask().version == "1"


@pytest.mark.slow
def test_its_runtime_is_replaced_if_it_dies_and_dies_with_the_agent(own_fleet):
    fleet = own_fleet
    stream = fleet.ask(stream=True, **ENDLESS)
    fleet.servers()[0].kill()
    with pytest.raises(openai.APIError):
        list(stream)
    assert fleet.ask().choices[0].message.content == ANSWER
    eventually(lambda: "worker_died" in fleet.site.events())
    (server,) = fleet.servers()
    fleet.site.stop()
    fleet.agent.kill()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    fleet.start()
    assert fleet.ask().choices[0].message.content == ANSWER
    checks = call_json(AGENT, "doctor", "--state", fleet.agent.folder, status=1)["checks"]
    assert {it["name"]: it["ok"] for it in checks}["runtime llama.cpp"]


@pytest.mark.slow
def test_a_runtime_that_hangs_or_is_missing_after_a_restart_costs_no_release(own_fleet):
    fleet = own_fleet
    fleet.publish("2", system="Be brief.")
    limits = {"request_seconds": 5, "trial_seconds": 0, "trial_requests": 0}
    assert fleet.site.roll_out("2", model=NAME, limits=limits)["state"] == "completed"
    for server in fleet.servers():
        server.suspend()
    eventually(lambda: fleet.ask().version == "2")
    fleet.agent.kill()
    (programs := fleet.folder / "programs").mkdir()
    fleet.agent.env[FOLDER_VARIABLE] = str(programs)
    fleet.start()
    with pytest.raises(openai.InternalServerError, match="llama-server is not installed"):
        fleet.ask()
    (programs / SERVER).symlink_to(find_program(SERVER))
    eventually(lambda: fleet.agent.http.get(f"{fleet.agent.url}/v2/health/ready").is_success, 90)
    assert fleet.ask().version == "2"


@pytest.mark.slow
def test_where_two_do_not_fit_one_stops_first(tmp_path, require):
    (config := tmp_path / "agent.toml").write_text('memory_budget = "200MB"\n')
    for fleet in _open(tmp_path, require, "--config", config):
        rollout = fleet.deploy("2", system="Be brief.")
        assert ("stopping_first" in fleet.site.events(), fleet.ask().version) == (True, "2")
        assert fleet.site.steer(rollout, "rollback")["state"] == "rolled-back"
        assert (fleet.ask().version, len(fleet.servers())) == ("1", 1)


@pytest.mark.slow
def test_a_first_wave_shadows_live_chats_and_refuses_other_answers(own_fleet):
    fleet, done = own_fleet, threading.Event()
    fleet.publish("2", system="Be brief.")
    write_gguf(fleet.folder / "other.gguf", answer=f"Valves leak badly;{END}")
    fleet.publish("3", "other.gguf")

    def traffic():
        while not done.wait(0.01):
            assert fleet.ask(language.text(time.monotonic_ns(), 1)).choices[0].message.content

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(traffic)
        try:
            good, bad = (
                fleet.site.roll_out(
                    it, model=NAME, min_samples=30, min_agreement=0.6, accept_changes=True
                )
                for it in "23"
            )
        finally:
            done.set()
    asking.result()
    assert (good["state"], bad["state"], fleet.ask().version) == ("completed", "halted", "2")
    assert "endings" in {it["gate"] for it in good["gates"]}


def test_a_device_is_left_out_if_it_is_too_small_or_too_old(fleet):
    site = fleet.site
    folder = fleet.publish("9", context=32_768, concurrency=16)
    needed = read_release(folder)["x86-cpu"].manifest.memory_bytes
    assert needed > 16 * 32_768 * 512  # Two layers of 64 keys and values, in FP16.
    with site.server.fleet.write() as work:
        device = work.db.exec(select(Device)).one()
        hello, found = device.hello, device.hello.capabilities
        small = replace(found, hardware=replace(found.hardware, memory_bytes=needed))
        reasons = []
        for change in ({"capabilities": small}, {"features": ("task:classification",)}, {}):
            device.hello = replace(hello, **change)
            placed = Placer(work, NAME, "9").place(device)
            reasons.append("" if placed.choices else placed.why_not)
    assert ("MB of memory" in reasons[0], "newer agent" in reasons[1], reasons[2]) == (
        True,
        True,
        "",
    )


@pytest.mark.slow
def test_deploy_compares_it_and_the_dashboard_shows_its_tokens(own_fleet, browser):
    fleet, site = own_fleet, own_fleet.site
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    now = "--soak", "0s", "--min-samples", "0", "--wait"
    smaller = chat_spec(fleet.folder, "2")
    assert "context is 512" in call(OPERATOR, "deploy", smaller, *now, env=login, status=1).stderr
    spec = chat_spec(fleet.folder, "3", generation={"context": CONTEXT, "system": "Be brief."})
    assert "another system prompt" in call(OPERATOR, "deploy", spec, *now, env=login).stderr
    assert [fleet.ask().version, fleet.ask(max_tokens=2).version] == ["3", "3"]
    assert fleet.agent.infer(path=NAME).status_code == 400
    eventually(lambda: "50.0%" in call(OPERATOR, "report", env=login).stdout)
    with closing(browser.new_page(base_url=site.client.url, viewport=WIDE)) as page:
        page.goto("/login")
        page.fill("[name=token]", site.token)
        press(page, "Log in")
        page.wait_for_url("/")
        for path, words in (
            ("/devices/one", "Tokens a second"),
            (f"/releases/{NAME}/3", "16,384 tokens"),
        ):
            page.goto(path)
            assert (words in page.inner_text("main"), barriers(page)) == (True, [])


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_smollm2_goes_from_its_name_to_an_offline_agent(tmp_path, require, monkeypatch, daemons):
    """It keeps any EDGEFLEET_CACHE, as the search takes ten minutes of one core."""
    language.use_llama_cpp(require, monkeypatch)
    monkeypatch.setenv("EDGEFLEET_CACHE", os.environ.get("EDGEFLEET_CACHE") or new_cache(tmp_path))
    report = edgefleet.build(language.smol_project(tmp_path), ["x86-cpu"], tmp_path / "release")
    assert (report.artifacts[0].score >= 95, report.artifacts[0].bytes <= 125e6) == (True, True)
    with closing(Site(tmp_path)) as site:
        agent = daemons(AgentProcess(site.enrol("one").folder))
        site.client.publish(tmp_path / "release")
        site.client.export(f"{report.name}:1.0.0", tmp_path / "smol.bundle")
    call(AGENT, "install", tmp_path / "smol.bundle", "--state", agent.folder)
    client = openai.OpenAI(base_url=f"{agent.start().url}/v1", api_key="none")
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    reply = client.chat.completions.create(model=report.name, messages=messages, temperature=0)
    assert ("Rome" in reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        True,
        "stop",
    )

    class City(pydantic.BaseModel):
        city: Literal["Paris", "Rome", "Oslo"]

    parsed = client.chat.completions.parse(
        model=report.name, messages=messages, response_format=City
    )
    assert isinstance(parsed.choices[0].message.parsed, City)
