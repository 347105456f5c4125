"""Seals a few bytes to a TPM 2.0, through tpm2-tools.

Nothing is stored in the TPM: its parent key is derived anew each time, from the seed that only
clearing it changes. No PCR is involved, so no update of the kernel or firmware locks a device out.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from edgefleet_agent.threads import Check
from edgefleet_common.errors import EdgefleetError

VARIABLE = "TPM2TOOLS_TCTI"
NO_TPM, KERNEL = "none", "device:/dev/tpmrm0"
COMMAND_SECONDS = 60
# Without `noda`, each power cut would count towards the TPM's lockout.
_USE = "fixedtpm|fixedparent|userwithauth|noda"
_PARENT = (
    *("--hierarchy=o", "--hash-algorithm=sha256", "--key-algorithm=ecc256:null:aes128cfb"),
    f"--attributes={_USE}|sensitivedataorigin|restricted|decrypt",
)
_INTEGRITY_FAILED = "(0x1df)"  # TPM_RC_INTEGRITY, of the private part.


class TpmError(EdgefleetError):
    code = "tpm"


class NoAnswerError(TpmError):
    """The TPM may answer later."""


class ForeignKeyError(TpmError):
    """The TPM works, and this key is not its own."""


class SealedKey(msgspec.Struct, frozen=True):
    public: bytes
    private: bytes


def tpm_of_this_machine() -> str:
    return os.environ.get(VARIABLE) or KERNEL


class Tpm:
    def __init__(self, address: str) -> None:
        """`address` is a TCTI, as tpm2-tools takes it."""
        self.address = address
        kind, _, path = address.partition(":")
        self._file = Path(path or "/dev/tpm0") if kind == "device" else None

    @property
    def is_present(self) -> bool:
        return self._file.exists() if self._file else self.address != NO_TPM

    def seal(self, secret: bytes, check: Check) -> SealedKey:
        with self._parent(check) as parent, _in_memory() as public, _in_memory() as private:
            options = ("--sealing-input=-", f"--attributes={_USE}")
            self._run("create", options, {"C": parent, "u": public, "r": private}, check, secret)
            return SealedKey(public.read(), private.read())

    def unseal(self, key: SealedKey, check: Check) -> bytes:
        with ExitStack() as stack:
            parent = stack.enter_context(self._parent(check))
            public, private, loaded = (
                stack.enter_context(_in_memory(it)) for it in (key.public, key.private, b"")
            )
            self._run("load", (), {"C": parent, "u": public, "r": private, "c": loaded}, check)
            self._make_room(check)
            return self._run("unseal", (), {"c": loaded}, check)

    @contextmanager
    def _parent(self, check: Check) -> Iterator[IO[bytes]]:
        if not self.is_present:
            raise TpmError("No TPM 2.0 was found.")
        if not shutil.which("tpm2"):
            raise TpmError("The TPM cannot be used without tpm2-tools. Install that package.")
        if self._file and not os.access(self._file, os.R_OK | os.W_OK, effective_ids=True):
            advice = "Put its user in the group that owns that file, usually tss."
            raise TpmError(f"The agent may not open {self._file}. {advice}")
        with _in_memory() as parent:
            self._make_room(check)
            self._run("createprimary", _PARENT, {"c": parent}, check)
            yield parent

    def _make_room(self, check: Check) -> None:
        """A TPM holds three objects. Unless the kernel manages it, each command leaves some."""
        if "tpmrm" not in self.address:
            self._run("flushcontext", ("--transient-object",), {}, check)

    def _run(
        self,
        tool: str,
        options: tuple[str, ...],
        files: dict[str, IO[bytes]],
        check: Check,
        given: bytes = b"",
    ) -> bytes:
        named = (f"-{letter}/dev/fd/{file.fileno()}" for letter, file in files.items())
        command = ["tpm2", tool, f"--tcti={self.address}", *options, *named]
        deadline, pipe = time.monotonic() + COMMAND_SECONDS, subprocess.PIPE
        with _in_memory(given) as stdin:
            passed = [it.fileno() for it in files.values()]
            process = subprocess.Popen(
                command, stdin=stdin, stdout=pipe, stderr=pipe, pass_fds=passed, cwd="/"
            )
        try:
            while time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=0.2)
                    if process.returncode:
                        raise _error(errors.decode(errors="replace"))
                    return output
                check()
            raise NoAnswerError(f"The TPM gave no answer within {COMMAND_SECONDS} s.")
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # A stuck driver outlives the signal.
                process.communicate(timeout=1)


@contextmanager
def _in_memory(data: bytes = b"") -> Iterator[IO[bytes]]:
    """A file for a tool. The disk may be full or read-only."""
    with os.fdopen(os.memfd_create("tpm"), "r+b", buffering=0) as file:
        file.write(data)
        file.seek(0)
        yield file


def _error(output: str) -> TpmError:
    if _INTEGRITY_FAILED in output.lower():
        return ForeignKeyError("The TPM was cleared, or this disk comes from another board.")
    if "tcti" in output.lower():  # The layer that carries commands to it.
        return NoAnswerError("The TPM does not answer.")
    said = [it.removeprefix("ERROR: ") for it in output.splitlines() if it.startswith("ERROR: ")]
    return TpmError(f"The TPM refused: {(said or ['no reason was given'])[0][:200]}.")
