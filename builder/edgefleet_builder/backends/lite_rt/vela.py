"""The back end that compiles TFLite for an Arm Ethos-U NPU, with Vela."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import msgspec

from edgefleet_builder.backends import Backend, Built
from edgefleet_builder.backends.lite_rt import LiteBackend
from edgefleet_builder.backends.lite_rt.graph import read_ops
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.formats.tflite_file import read_model
from edgefleet_builder.job import Job
from edgefleet_builder.tool_environment import run_tool
from edgefleet_common.toml import convert_table
from edgefleet_targets.profiles import Target

NPU_OPERATOR = "custom.ethos-u"
NAMED_OPERATORS = 5


class Settings(msgspec.Struct, frozen=True):
    """The `[build]` table of the target's profile."""

    accelerator: str
    system_config: str
    memory_mode: str
    min_accelerated: float  # The share of multiply-adds that the NPU must take.


def open_backend(job: Job, target: Target) -> Backend:
    return VelaBackend(job, target)


class VelaBackend(LiteBackend):
    def __init__(self, job: Job, target: Target) -> None:
        super().__init__(job, target)
        self._settings = convert_table(target.build, Settings, Path(target.name), "build.")
        self.max_float_macs = min(self.max_float_macs, 1 - self._settings.min_accelerated)

    def compile(self, built: Built) -> Built:
        self.job.progress.say("compiling with Vela")
        plain, settings = built.files[0], self._settings
        command = [sys.executable, "-m", "ethosu.vela", plain.name, "--output-dir=."]
        command += ["--config=Arm/vela.ini", f"--accelerator-config={settings.accelerator}"]
        command += [f"--system-config={settings.system_config}"]
        command += [f"--memory-mode={settings.memory_mode}"]
        run_tool(command, "Vela cannot compile the model", plain.parent)
        compiled = plain.with_stem(f"{plain.stem}_vela")
        notes = self._check_placement(plain, compiled)
        with next(plain.parent.glob("*_summary_*.csv")).open() as file:
            estimate = round(1000 * float(next(csv.DictReader(file))["inference_time"]), 2)
        return replace(built, files=(compiled,), stand_in=plain, estimated_ms=estimate, notes=notes)

    def _check_placement(self, plain: Path, compiled: Path) -> tuple[str, ...]:
        """Checks that the NPU gets enough of the work, and returns notes for the report.

        Vela succeeds even if it leaves every operator on the CPU.
        """
        before, after = (list(read_ops(read_model(path), {})) for path in (plain, compiled))
        left = sorted((op for op in after if op.kind != NPU_OPERATOR), key=lambda op: -op.macs)
        share = sum(op.macs for op in left) / (sum(op.macs for op in before) or 1)
        if len(left) == len(after) or share > 1 - self._settings.min_accelerated + 1e-9:
            names = {layer.core.outputs: layer.name for layer in self.layers}
            worst = left[:NAMED_OPERATORS]
            named = ", ".join(f"{op.kind} at {names.get(op.outputs, op.name)!r}" for op in worst)
            raise RefusedError(
                f"Vela leaves {share:.0%} of the multiply-adds on the CPU, such as {named}. "
                "The NPU takes only integer tensors of fixed shapes."
            )
        if not left:
            return ()
        return (
            f"{len(left)} operators, with {share:.0%} of the multiply-adds, run on the CPU. "
            "Vela's estimate leaves them out.",
        )
