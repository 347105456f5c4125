"""Applications on a device, which keep their own tally of what they got."""

import json
import socket
import threading
import time
from collections import Counter
from http.client import HTTPException, HTTPResponse
from urllib.parse import urlsplit

from tests.support.releases import MODEL, RED

OUTCOMES = ("failed", "busy", "unavailable", "abandoned", "bad_input")
TRANSCRIBE = "/v1/audio/transcriptions"


def address_of(agent):
    url = urlsplit(agent.url)
    return url.hostname, url.port


class Callers:
    def __init__(self, agent):
        self._agent, self._lock = agent, threading.Lock()
        self.got = Counter()  # By model and outcome.
        self.waits = []  # Of answered requests, in seconds.

    def ask(self, data=RED, model=MODEL, patience=60, query=""):
        """The outcome, and the reply. It is "lost" if the agent was not there to the end."""
        start = time.monotonic()
        try:
            with self.send(data, model, query) as link, HTTPResponse(link) as response:
                link.settimeout(patience)
                response.begin()
                outcome = _outcome(response.status, reply := json.load(response))
        except (OSError, HTTPException) as error:
            outcome, reply = "abandoned" if isinstance(error, TimeoutError) else "lost", repr(error)
        self.note(outcome, model)
        if outcome == "answered":
            self.waits.append(time.monotonic() - start)
        return outcome, reply

    def note(self, outcome, model=MODEL, count=1):
        with self._lock:
            self.got[model, outcome] += count

    def connect(self):
        return socket.create_connection(address_of(self._agent), 60)

    def send(self, data=RED, model=MODEL, query="", promised=None, path=None):
        """The connection, for its owner to read or close."""
        path = path or f"/v1/models/{model}/predict"
        head = f"POST {path}{query} HTTP/1.1\r\nHost: agent\r\n"
        head += f"Content-Length: {promised or len(data)}\r\n\r\n"
        link = self.connect()
        try:
            link.sendall(head.encode() + data)
        except OSError:
            link.close()
            raise
        return link

    def stall(self, model=MODEL, promised=1000, sent=0, path=None):
        """An upload that stops part of the way."""
        return self.send(bytes(sent), model, promised=promised, path=path)


def _outcome(status, reply):
    if status == 503:
        return "busy" if reply["error"]["code"] == "busy" else "unavailable"
    return {2: "answered", 4: "bad_input", 5: "failed"}[status // 100]


def reported(site):
    """The server's tally, in the form of `Callers.got`."""
    tally = Counter()
    for row in site.client.report():
        tally[row["model"], "answered"] += row["requests"] - row["errors"] - row["bad_input"]
        for outcome in OUTCOMES:
            tally[row["model"], outcome] += row[outcome]
    return +tally
