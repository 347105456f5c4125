"""Downloads all that an agent would on a first install, checks each file's hash, and keeps none."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from edgefleet_agent.settings import Settings
from edgefleet_agent.update.fetcher import FILES_AT_ONCE
from edgefleet_ota.delta.layout import SMALLEST_FOR_A_DELTA, Offer
from edgefleet_ota.errors import MalformedError, NotFoundError, TamperedError
from edgefleet_ota.formats import decode, digest_of
from edgefleet_ota.manifest import File, Manifest, parse_manifest
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.chunks import Chunk, Fetch, parse_chunk
from edgefleet_ota.transfer.window import Window


class Downloads:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._inboxes: dict[int, asyncio.Queue[Chunk | None]] = {}
        self._streams = asyncio.Semaphore(FILES_AT_ONCE)
        self.bytes_received = 0

    def deliver(self, payload: bytes) -> None:
        with suppress(MalformedError, KeyError):
            chunk = parse_chunk(payload)
            self._inboxes[chunk.stream].put_nowait(chunk)

    async def roots_after(self, version: int) -> list[bytes]:
        roots: list[bytes] = []
        with suppress(NotFoundError):
            while True:
                roots.append(await self._read(names.metadata("root", version + len(roots) + 1)))
        return roots

    async def artifact(self, sha256: str, root_version: int) -> Manifest:
        await self.roots_after(root_version)
        await self._read(names.time(secrets.token_hex(16)))
        for role in ("timestamp", "snapshot", "targets"):
            await self._read(names.metadata(role))
        if digest_of(data := await self._read(names.file(sha256))) != sha256:
            raise TamperedError("The manifest differs from its signed hash.")
        manifest = parse_manifest(data)
        files = {file.sha256: file for file in manifest.files}
        await asyncio.gather(*map(self._file, files.values()))
        return manifest

    async def _file(self, file: File) -> None:
        wanted: File | Offer = file
        async with self._streams:
            if file.size >= SMALLEST_FOR_A_DELTA:
                with suppress(NotFoundError):
                    offer = decode(await self._read(names.delta(file.sha256, None)), Offer, "offer")
                    wanted = offer if offer.size < file.size else file
            digest = hashlib.sha256()
            await self._stream(names.file(wanted.sha256), digest.update)
        if digest.hexdigest() != wanted.sha256:
            raise TamperedError(f"{file.path} differs from its signed hash.")

    async def _read(self, name: str) -> bytes:
        parts: list[bytes] = []
        await self._stream(name, parts.append)
        return b"".join(parts)

    async def _stream(self, name: str, take: Callable[[bytes], None]) -> None:
        stream, window = secrets.randbits(32), Window(name, 0, Settings.reply_timeout_seconds)
        inbox = self._inboxes[stream] = asyncio.Queue()
        try:
            while not window.finished:
                for start in window.requests(time.monotonic()) if inbox.empty() else ():
                    self._send(msgspec.json.encode(Fetch(stream, name, start)))
                tick = asyncio.get_running_loop().call_at(window.due, inbox.put_nowait, None)
                if chunk := await inbox.get():
                    window.receive(chunk, time.monotonic())
                tick.cancel()
                while data := window.take():
                    self.bytes_received += len(data)
                    take(data)
        finally:
            del self._inboxes[stream]
