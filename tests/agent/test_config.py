import pytest

from edgefleet_agent.config import load_config
from edgefleet_common.errors import InputError

FILE = """
port = 1
threads = 1
heartbeat = 45
state = "state"
memory_budget = "500M"
[labels]
line = 3
[cameras.door]
source = "clip.mp4"
model = "birds"
"""


def _load(tmp_path, text, **flags):
    (tmp_path / "agent.toml").write_text(text)
    return load_config(tmp_path / "agent.toml", flags)


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    for name, value in {"PORT": "2", "THREADS": "2", "METERED": "True"}.items():
        monkeypatch.setenv(f"EDGEFLEET_AGENT_{name}", value)
    config = _load(tmp_path, "\ufeff" + FILE.replace("\n", "\r\n"), port=3, threads=None)
    assert (config.port, config.threads, config.metered) == (3, 2, True)
    assert (config.heartbeat_seconds, config.memory_budget_bytes) == (45, 500 * 10**6)
    assert (config.folder, config.labels) == (tmp_path / "state", {"line": "3"})
    assert config.cameras["door"].source == str(tmp_path / "clip.mp4")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot = 1", "Did you mean port"),
        (FILE + "fps = 3", "cameras.door.fps"),
        ("port = 'high'", "`port`"),
        ("heartbeat = 'often'", "not a duration"),
        ("memory_budget = 500", "Give a unit"),
        ("proxy = 'squid:3128'", "http://HOST:PORT"),
        (FILE.replace("door", '"a/b"'), "camera's name"),
        ("port = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        _load(tmp_path, text)


def test_a_mistyped_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_AGENT_METRED", "1")
    with pytest.raises(InputError, match="Did you mean metered"):
        _load(tmp_path, "")


def test_listening_off_loopback_needs_a_real_token(tmp_path):
    with pytest.raises(InputError, match="needs a token"):
        _load(tmp_path, "host = '0.0.0.0'").read_token()
    (tmp_path / "token").write_text("short\n")
    with pytest.raises(InputError, match="16 or more"):
        _load(tmp_path, "token_file = 'token'").read_token()


def test_a_capture_rule_needs_no_key_and_can_be_told_to_the_server(tmp_path):
    (file := tmp_path / "agent.toml").write_text("[capture.birds.rules.flagged]")
    assert load_config(file, {}).given == {"capture.birds.rules.flagged.enabled": True}
