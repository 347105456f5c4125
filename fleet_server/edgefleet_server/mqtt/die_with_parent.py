"""Runs a command that dies with its parent, even if that is killed. It takes PARENT COMMAND...

Otherwise a broker would outlive a crashed server, and hold the port against the next one.
"""

import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_MAX_FILES = 2**18

if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the broker is ready to reload.
    if sys.platform == "linux":
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each device takes one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MAX_FILES), most))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[2], sys.argv[2:])
