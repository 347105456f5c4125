"""The broker image's command, beside a real server that only writes files for it."""

import os
import shutil
import threading
from contextlib import closing, suppress

import pytest

from device_targets.errors import EdgefleetError
from ota.mqtt import Connection
from tests.deploy.files import DEPLOY
from tests.support.engines import free_ports
from tests.support.processes import Daemon
from tests.support.site import Site
from tests.support.waiting import eventually
