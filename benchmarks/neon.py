"""ARM instructions for one 1080p frame, counted under qemu. A count is not a time."""

import subprocess
import tempfile
from pathlib import Path

import edgefleet_targets

NATIVE = Path(edgefleet_targets.__file__).parent / "preprocess/native"


def instructions(program, kernels):
    """With one instruction in each block, qemu logs a line for each that it runs."""
    usage = subprocess.run(["qemu-aarch64", "-h"], capture_output=True, text=True).stdout
    single = "-one-insn-per-tb" if "one-insn-per-tb" in usage else "-singlestep"
    command = ["qemu-aarch64", "-cpu", "cortex-a53", single, "-d", "exec,nochain", program, kernels]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        lines = sum(block.count(b"\n") for block in iter(lambda: run.stderr.read(2**20), b""))
    assert run.returncode == 0
    return lines


def main():
    sources = [*set(NATIVE.glob("*.c")) - {NATIVE / "binding.c"}, Path(__file__).with_suffix(".c")]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-std=c11", "-ffp-contract=off", "-static", f"-I{NATIVE}"]
        subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-o", f"{folder}/a"], check=True)
        none, neon, scalar = (instructions(f"{folder}/a", it) for it in ("none", "neon", "scalar"))
    ratio = (scalar - none) / (neon - none)
    print(f"NEON {neon - none:,}, scalar {scalar - none:,}: {ratio:.1f} times")


if __name__ == "__main__":
    main()
