"""Options that several of the commands share."""

from pathlib import Path
from typing import Annotated

import typer

AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load a source that holds code. It will run here.")
]
Experiment = Annotated[
    str | None, typer.Option(metavar="EXPERIMENT", help="Log the build to MLFLOW_TRACKING_URI.")
]
ReleaseName = Annotated[str, typer.Argument(metavar="NAME:VERSION")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="Only devices with this label, or name=NAME. Repeatable."
    ),
]
KeyFiles = Annotated[
    list[Path] | None, typer.Option("--key", help="A key that is kept off the server. Repeatable.")
]
PassphraseFile = Annotated[
    Path | None,
    typer.Option("--passphrase-file", help="Holds the passphrase. Or set EDGEFLEET_PASSPHRASE."),
]
NewPassphraseFile = Annotated[
    Path | None, typer.Option("--new-passphrase-file", help="Holds the new passphrase.")
]
DataFolder = Annotated[Path, typer.Option("--data", help="The server's folder.")]
DEFAULT_DATA = Path("edgefleet-data")
DatabaseUrl = Annotated[
    str | None, typer.Option("--database", help="sqlite, or postgresql://USER@HOST/NAME.")
]
StorageUrl = Annotated[
    str | None,
    typer.Option("--storage", help="For releases and samples: folder, or s3://BUCKET/PREFIX."),
]
S3Endpoint = Annotated[
    str | None, typer.Option("--s3-endpoint", help="As https://HOST:PORT. '' is Amazon's.")
]
GroupName = Annotated[str | None, typer.Option("--group", help="Only this group's devices.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="Only this device.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it, and exit with 0 only on success.")]
Timeout = Annotated[str | None, typer.Option(help="Stop waiting after this long, as 10m.")]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes", help="Let through a release that breaks callers or answers otherwise."
    ),
]
AcceptSize = Annotated[
    bool,
    typer.Option("--accept-size", help="Let its input size change. Answers are still compared."),
]
AllowCode = Annotated[
    bool, typer.Option("--allow-code", help="Run the release's Python steps, which you trust.")
]
