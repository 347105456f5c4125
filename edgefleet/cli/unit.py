"""`edgefleet unit`."""

import typer

from edgefleet.cli.console import JsonFlag, emit
from edgefleet.cli.passphrases import CREDENTIAL
from edgefleet_common.systemd import SANDBOX, quoted_command

app = typer.Typer()

_UNIT = """\
[Unit]
Description=Edgefleet server
Wants=network-online.target
After=network-online.target postgresql.service
StartLimitIntervalSec=0

[Service]
Type=notify
# It may set OPTIONS, as to "--address fleet.example.org", and the secrets of PostgreSQL and S3.
EnvironmentFile=-/etc/edgefleet/server.env
# The passphrase, if /etc/credstore.encrypted has it. See docs/operations.md.
LoadCredentialEncrypted={credential}
# Some versions of systemd can otherwise not reach the TPM that sealed it.
DeviceAllow=char-tpm rw
ExecStart={command} server --data /var/lib/edgefleet-server $OPTIONS
Restart=always
RestartSec=2
# An upgrade migrates the database first, which must not be cut short.
TimeoutStartSec=infinity
KillMode=mixed
# The broker needs an open file for each device.
LimitNOFILE=65536
# A core dump would put the keys on the disk.
LimitCORE=0

User=edgefleet-server
StateDirectory=edgefleet-server
StateDirectoryMode=0700
UMask=0077
# For port 443.
AmbientCapabilities=CAP_NET_BIND_SERVICE
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
PrivateDevices=yes
{sandbox}

[Install]
WantedBy=multi-user.target
"""


@app.command()
def unit(as_json: JsonFlag = False) -> None:
    """Print a systemd unit that runs this installation's server."""
    text = _UNIT.format(command=quoted_command("edgefleet"), sandbox=SANDBOX, credential=CREDENTIAL)
    emit({"unit": text}, as_json, lambda: print(text, end=""))
