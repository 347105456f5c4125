"""Builds the C extension. All else about the package is in pyproject.toml."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("device_targets/preprocess/native")
# Buffers joined the stable ABI in 3.11, so one wheel serves from there on and 3.10 needs its own.
STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

extension = Extension(
    "device_targets.preprocess._native",
    sources=sorted(map(str, NATIVE.glob("*.c"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    extra_compile_args=["-O3", "-std=c11", "-ffp-contract=off", "-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
)
options = {"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {}
setup(ext_modules=[extension], options=options)
