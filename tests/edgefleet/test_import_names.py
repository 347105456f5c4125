import sys

from tests.support.processes import call

SCRIPT = """
import edgefleet, edgefleet.cli.main, edgefleet_agent.cli
print(edgefleet.build.__name__, edgefleet.Pipeline.__name__, edgefleet.Client.__name__)
"""


def test_a_users_own_modules_hide_none_of_ours(tmp_path):
    for name in ("agent", "builder", "common", "device_targets", "fleet_server", "ota"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert call([sys.executable, tmp_path / "script.py"]).stdout == "build Pipeline Client\n"
