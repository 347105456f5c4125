"""The deployment files, as the tools that deploy them read them."""

import json
import re
import shutil
import sys
from pathlib import Path

import yaml

from tests.support.checkout import PROJECT
from tests.support.processes import call

DEPLOY = PROJECT / "deploy"
COMPOSE_VARIABLES = {
    "EDGEFLEET_ADDRESS": "localhost",
    "EDGEFLEET_DATABASE_PASSWORD": "p@ss/word",
    "EDGEFLEET_PASSPHRASE_FILE": "/run/passphrase",
}
_TOOLS = f"{PROJECT}/.venv/side/deploy/bin:{Path(sys.executable).parent}"


def find_tool(name):
    return shutil.which(name, path=_TOOLS) or shutil.which(name)


def compose_config(tool, variables, **options):
    """An operator's own `.env` is left out."""
    command = [
        tool("docker-compose"),
        "--env-file=/dev/null",
        "-f",
        DEPLOY / "compose/compose.yaml",
    ]
    return call(command, "config", "--format=json", env=variables, **options)


def compose_services(tool, **variables):
    done = compose_config(tool, COMPOSE_VARIABLES | variables)
    assert not done.stderr
    return json.loads(done.stdout)["services"]


def kubernetes_objects(tool):
    done = call([tool("kubectl"), "kustomize", DEPLOY / "kubernetes"])
    assert not done.stderr
    return list(yaml.safe_load_all(done.stdout))


def of_kind(objects, *kinds):
    return [it for it in objects if it["kind"] in kinds]


def stages():
    """What each stage of the Dockerfile starts from, and the rest of its text."""
    text = (PROJECT / "Dockerfile").read_text()
    found = re.findall(r"^FROM (\S+) AS (\w+)$(.*?)(?=^FROM |\Z)", text, re.MULTILINE | re.DOTALL)
    return {name: (parent, body) for parent, name, body in found}


def extras_of(stage):
    (extras,) = re.findall(r"(?:install\.sh extras |ARG AGENT_EXTRAS=)([\w,]+)", stages()[stage][1])
    return extras
