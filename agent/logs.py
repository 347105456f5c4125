"""The log of the daemon and of its launcher."""

import logging
import os

from agent.config import Config


def begin(config: Config) -> None:
    # The journal adds its own time.
    layout = "%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s"
    logging.basicConfig(level=logging.WARNING, format=layout)
    logging.getLogger("agent").setLevel(config.log_level.upper())
