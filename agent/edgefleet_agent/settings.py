"""What a running device is set to: its configuration, and the parts that a simulation replaces."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from edgefleet_agent.config import Config
from edgefleet_agent.serving.worker import Launcher, ProcessWorker
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.probe import probe

MEMORY_SHARE = 0.9  # Of the device's memory, for models.


@dataclass(frozen=True)
class Settings:
    threads: int = 0
    heartbeat_seconds: float = 30
    bytes_per_second: int | None = None
    reply_timeout_seconds: float = 8  # Silence for this long means that a message was lost.
    memory_budget: int | None = None
    metered: bool = False
    proxy: str | None = None
    summaries: bool = True
    launch: Launcher = ProcessWorker
    probe: Callable[[str | None], Capabilities] = probe
    sensor_root: Path = Path("/sys")

    @classmethod
    def of(cls, config: Config) -> "Settings":
        return cls(
            threads=config.threads,
            heartbeat_seconds=config.heartbeat_seconds,
            bytes_per_second=config.bytes_per_second,
            memory_budget=config.memory_budget_bytes,
            metered=config.metered,
            proxy=config.proxy,
            summaries=config.summaries,
        )

    def memory_for_workers(self) -> int:
        """The bytes that all workers together may use."""
        most = int(psutil.virtual_memory().total * MEMORY_SHARE)
        return min(self.memory_budget or most, most)
