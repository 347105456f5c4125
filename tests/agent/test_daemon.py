"""Living on a device: first boot, systemd, sockets, firewalls, budgets and telemetry."""

import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from sqlmodel import select

from edgefleet_agent.serving import worker as workers
from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.serving.wire import Stage
from edgefleet_common.errors import InputError
from edgefleet_ota.summary import FEWEST_IN_A_SUMMARY, LOOKS, look_bin
from edgefleet_server.domain.stats import merged
from edgefleet_server.store.tables.telemetry import Rollup
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call
from tests.support.proxy import Proxy
from tests.support.releases import BLUE, MODEL, RED
from tests.support.waiting import eventually


@pytest.mark.slow
def test_boards_from_one_image_enrol_when_the_server_appears(site, tmp_path, daemons):
    (tmp_path / "token").write_text(site.client.create_token(500)["token"] + "\r\n")
    (tmp_path / "agent.toml").write_text('join_token_file = "token"\n[labels]\nimage = "one"')
    site.stop()
    env = {"EDGEFLEET_AGENT_CONFIG": str(tmp_path / "agent.toml")}
    boards = [daemons(AgentProcess(tmp_path / name, env)).start(wait=False) for name in "ab"]
    eventually(lambda: all("Not enrolled yet" in board.log for board in boards))
    boards[0].stop()
    site.start()
    boards[0].start()
    eventually(lambda: [it["online"] for it in site.client.devices({"image": "one"})] == [True] * 2)


def test_readiness_watchdog_and_a_shutdown_that_finishes_its_requests(
    site, agent_process, tmp_path
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, ThreadPoolExecutor() as pool:
        systemd.bind(name := f"\0edgefleet-{tmp_path.name}-{id(systemd)}")
        systemd.settimeout(60)
        agent_process.env = {"NOTIFY_SOCKET": f"@{name[1:]}", "WATCHDOG_USEC": "2000000"}
        agent_process.start()
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        site.deploy("1")

        _, worker = agent_process.family()
        worker.send_signal(signal.SIGSTOP)
        in_flight = pool.submit(agent_process.serves)
        waiting = f'waiting{{model="{MODEL}"}} 1'
        eventually(lambda: waiting in agent_process.http.get(f"{agent_process.url}/metrics").text)
        for process in (worker, agent_process.process):
            process.send_signal(signal.SIGTERM)
        worker.send_signal(signal.SIGCONT)
        assert (in_flight.result(), agent_process.process.wait(30)) == ("1", 0)
    assert not psutil.pid_exists(worker.pid)
    eventually(lambda: not site.client.device("one")["online"], 4)  # Sooner than any time-out.


@pytest.mark.parametrize("program", [AGENT, OPERATOR], ids=["agent", "server"])
@pytest.mark.slow
def test_systemd_accepts_the_unit(require, tmp_path, program):
    analyse = require(shutil.which("systemd-analyze"), "systemd-analyze")
    (unit := tmp_path / "edgefleet.service").write_text(call(program, "unit").stdout)
    assert unit.name not in call([analyse], "verify", "--recursive-errors=no", unit).stderr
    call([analyse], "security", "--offline=true", "--threshold=30", unit)


@pytest.mark.slow
def test_a_token_guards_the_port_and_permissions_guard_the_socket(
    site, agent_process, tmp_path_factory
):
    folder, token = tmp_path_factory.mktemp("s"), "0123456789abcdef"
    (folder / "token").write_text(token)
    options = ("--socket", folder / "api", "--token-file", folder / "token")
    agent_process.start(*options).kill()  # Its socket stays behind.
    agent_process.start(*options)
    site.deploy("1")
    statuses = [
        agent_process.post(headers={"Authorization": f"Bearer {shown}"}).status_code
        for shown in (token[:-1], token.upper(), token)
    ]
    assert (agent_process.post().status_code, statuses) == (401, [401, 401, 200])
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(folder / "api"))) as local:
        assert local.post(f"http://agent/v1/models/{MODEL}/predict", content=RED).status_code == 200
    assert (folder / "api").stat().st_mode & 0o777 == 0o660


@pytest.mark.slow
def test_a_site_behind_a_proxy_that_allows_only_web_ports(open_site):
    site = open_site("mosquitto")
    site.stop()
    site.start(websocket_port=0)
    settings = site.server.settings
    broker = psutil.Process(site.server.broker._process.pid)
    assert {it.laddr.ip for it in broker.net_connections() if it.status == "LISTEN"} == {
        "127.0.0.1"
    }
    with Proxy({settings.enroll_port, settings.websocket_port}, "user:p@ss") as proxy:
        agent = site.enrol("one", proxy=proxy.url).start(proxy=proxy.url)
        site.deploy("1", ballast=500_000)
        assert (agent.serves(), proxy.bytes > 500_000) == ("1", True)
        assert agent.link.state.startswith("connected to wss://")
        eventually(lambda: agent.restart(proxy=proxy.url).device.journal.state.broker)
        proxy.refused.clear()
        site.deploy("2")
        assert proxy.refused == []  # It now tries first what worked last.
        agent.stop()


@pytest.mark.slow
def test_models_share_a_memory_budget(site):
    agent = site.add()
    site.deploy("1")
    one = agent.dispatcher.active.worker.memory_bytes()
    agent.restart(memory_budget=int(2.5 * one)).serves()
    site.deploy("1", name="second")
    site.publish("1", name="third")
    assert "MB of memory" in site.roll_out("1", model="third")["devices"][0]["reason"]
    assert [it.is_ready for it in agent.device.dispatchers.all.values()] == [True, True, False]


@pytest.mark.slow
def test_a_worker_that_dies_in_a_decoder_blames_the_input(site, monkeypatch):
    agent = site.add()
    site.deploy("1")
    site.deploy("2")
    real = workers.receive

    def die_while_reading(link):
        if (received := real(link))[0] == Stage(reading=False):
            raise EOFError
        return received

    for _ in range(4):
        eventually(lambda: not agent.dispatcher.active.worker.death())
        with monkeypatch.context() as patch:
            patch.setattr(workers, "receive", die_while_reading)
            with pytest.raises(InputError, match="could not be read"):
                agent.ask()
    eventually(lambda: agent.serves() == "2")
    assert agent.status.failure is None


@pytest.mark.slow
@pytest.mark.parametrize("has_standby", [True, False])
def test_a_bad_input_that_meets_a_dead_worker_is_no_failure_of_the_model(
    site, monkeypatch, has_standby
):
    agent = site.add()
    site.deploy("1")
    if has_standby:
        site.deploy("2")
        eventually(lambda: agent.dispatcher.standby)
    real, caller, deaths = workers.receive, threading.current_thread(), [EOFError]

    def die_once(link):
        if deaths and threading.current_thread() is caller:
            raise deaths.pop()
        return real(link)

    monkeypatch.setattr(workers, "receive", die_once)
    with pytest.raises(NotServingError if has_standby else InputError):
        agent.ask(b"no picture")
    with pytest.raises(InputError):
        agent.ask(b"no picture")
    assert agent.dispatcher.health().errors == 0


@pytest.mark.parametrize("summaries", [True, False])
@pytest.mark.slow
def test_telemetry_summarises_many_requests_and_never_a_few(site, tmp_path, summaries):
    for name, text in {"type": "cpu", "temp": "51000"}.items():
        (zone := tmp_path / "sys/class/thermal/thermal_zone0").mkdir(parents=True, exist_ok=True)
        (zone / name).write_text(text)
    (chip := tmp_path / "sys/class/hwmon/hwmon0").mkdir(parents=True)
    (chip / "power1_input").write_text("4000000")
    agent = site.add(summaries=summaries, sensor_root=tmp_path / "sys")
    site.deploy("1")

    def reports_after(pictures, total):
        for data in pictures:
            agent.ask(data)
        eventually(
            lambda: [it["requests"] for it in site.client.device("one")["traffic"]] == [total]
        )
        with site.server.fleet.read() as work:
            stats = merged(it.stats for it in work.db.exec(select(Rollup)))
        return stats.classes, stats.confidence, stats.looks

    few, nothing = FEWEST_IN_A_SUMMARY - 1, ({}, {}, {})
    assert reports_after([RED] * few, few) == nothing
    expected = {0: few, 2: 1}, {9: few + 1}, {name: {look_bin(0): few + 1} for name in LOOKS}
    assert reports_after([BLUE], few + 1) == (expected if summaries else nothing)

    vitals = eventually(
        lambda: (
            agent.ask()
            and (it := site.client.device("one")["vitals"])
            and it["joules_per_inference"]
            and it
        )
    )
    assert (vitals["celsius"], vitals["watts"]) == ({"cpu": 51.0}, 4.0)
    assert vitals["joules_per_inference"] <= 4.1 * (vitals["seconds"] + 0.1)


def test_the_supervisor_imports_nothing_heavy():
    script = "import sys, edgefleet_agent.cli, edgefleet_agent.api.server; print(*sys.modules)"
    heavy = {"boto3", "numpy", "PIL", "zstandard", "av", "onnxruntime", "pydantic"}
    assert not heavy & set(call([sys.executable, "-c", script]).stdout.split())
