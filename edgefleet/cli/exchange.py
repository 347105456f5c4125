"""The commands of `edgefleet release` that take a release's folder to other tools and back."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefleet.cli.console import JsonFlag, emit, err, say
from edgefleet_common.durable import write_durably

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(help="A release's folder.")]
PlainHttp = Annotated[bool, typer.Option("--plain-http", help="For a registry without TLS.")]


@app.command()
def sbom(
    folder: Folder,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Default: print it.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a release's bill of materials, in CycloneDX."""
    from edgefleet.exchange.sbom import release_sbom

    document = release_sbom(folder)
    if out:
        write_durably(out, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    emit(document, as_json or not out, lambda: say(f"Wrote {out}."))


@app.command()
def push(
    folder: Folder,
    reference: Annotated[str, typer.Argument(help="HOST/PATH, with a :TAG unless the version's.")],
    plain_http: PlainHttp = False,
    as_json: JsonFlag = False,
) -> None:
    """Put a release in an OCI registry."""
    from edgefleet.exchange.oci import push_release

    with err.status("Checking") as status:
        stored = push_release(folder, reference, plain_http=plain_http, progress=status.update)
    emit(stored, as_json, lambda: say(f"Pushed {stored.reference}"))


@app.command()
def pull(
    reference: Annotated[str, typer.Argument(help="HOST/PATH:TAG, or HOST/PATH@DIGEST.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the release.")],
    plain_http: PlainHttp = False,
    as_json: JsonFlag = False,
) -> None:
    """Fetch a release from an OCI registry, and check its hashes."""
    from edgefleet.exchange.oci import pull_release

    with err.status("Asking") as status:
        stored = pull_release(reference, out, plain_http=plain_http, progress=status.update)
    note = f"Pulled {stored.name}:{stored.version}. Next: edgefleet release publish {out}"
    emit(stored, as_json, lambda: say(note))


@app.command()
def triton(
    folder: Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="The model repository to add it to.")],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="By default, the plainest ONNX artifact.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export an artifact for Triton or KServe."""
    from edgefleet.exchange.triton import export_triton

    place = export_triton(folder, out, target)
    note = f"Wrote {place}. Next: tritonserver --model-repository {out}"
    emit({"name": place.name, "folder": str(place)}, as_json, lambda: say(note))
