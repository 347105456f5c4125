"""Installs `fake_runtime` as a plugin, and makes releases for it."""

import shutil

from msgspec.structs import replace

from edgefleet_ota.release import RESERVE_FOLDER
from edgefleet_targets.profiles import RESERVE
from tests.support import fake_runtime
from tests.support.checkout import PROJECT
from tests.support.plugins import register_plugin
from tests.support.releases import make_release
from tests.support.site import QUICK


class FakeHardware:
    def __init__(self, folder, monkeypatch):
        found = QUICK["probe"](None)  # Before the plugin is there, as other tests share it.
        self.folder = folder / "plugin"
        self.folder.mkdir()
        register_plugin(self.folder, "edgefleet.runtimes", fake=fake_runtime.__name__)
        monkeypatch.syspath_prepend(self.folder)
        monkeypatch.setenv("PYTHONPATH", f"{self.folder}:{PROJECT}")
        monkeypatch.setenv("EDGEFLEET_TARGETS", str(self.folder))
        monkeypatch.setenv("FAKE_NPU", str(self.folder / "npu"))
        (self.folder / "npu").touch()
        hardware = replace(found.hardware, cores=2, accelerators=fake_runtime.accelerators(None))
        runtimes = found.runtimes | {"fake": fake_runtime.probe()}
        self.probe = lambda _: replace(found, hardware=hardware, runtimes=runtimes)

    @property
    def clashes(self):
        """How often a second model was loaded on the accelerator."""
        return (self.folder / "npu").read_text().count("clash")

    def target(self, name, rank, *lines, processor="cpu"):
        head = f'name = "{name}"\ndescription = "A fake."\nrank = {rank}\nruntime = "fake"\n'
        head += f'processor = "{processor}"\nprecisions = ["fp32"]\n'
        (self.folder / f"{name}.toml").write_text(head + "\n".join(lines))

    def npu(self, name, *lines):
        needs = ('needs.accelerator = "fake-npu"', "limits.exclusive = true")
        self.target(name, 50, *needs, *lines, processor="npu")

    def release(self, version, target, **reserve):
        """With `reserve`, the options of its reserve."""
        folder = make_release(self.folder, version, targets=(target,))
        if reserve:
            made = make_release(self.folder / "r", version, targets=(RESERVE,), **reserve)
            shutil.move(made, folder / RESERVE_FOLDER)
        return folder
