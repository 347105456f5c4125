"""`edgefleet sample`."""

from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, local_time, print_table, say
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName
from edgefleet.client.http import Document
from edgefleet_common.errors import InputError
from edgefleet_common.wording import name_some

app = typer.Typer(no_args_is_help=True, help="Inputs that devices have kept and sent.")

State = Annotated[
    str | None, typer.Option(help="unlabelled, labelled, rejected, from-device or disputed.")
]
Site = Annotated[str | None, typer.Option(help="Only this site's.")]
ClassName = Annotated[str | None, typer.Option("--class", help="In its answer or its label.")]
Rule = Annotated[str | None, typer.Option(help="That took it.")]
Version = Annotated[str | None, typer.Option(help="That answered.")]
SHOWN, MAX_NAMED = 50, 3
_PLACES = {"box", "mask"}


@app.command("list")
def list_samples(
    model: str,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[SAMPLE]...")] = None,
    device: DeviceName = None,
    site: Site = None,
    class_name: ClassName = None,
    rule: Rule = None,
    version: Version = None,
    state: State = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {SHOWN}, or all with --json.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List a model's samples, the last to arrive first."""
    most = limit or (None if as_json else SHOWN)
    wanted = {"device": device, "site": site, "rule": rule, "version": version, "state": state}
    wanted["ids"] = ",".join(ids) if ids else None
    found = connect().samples(model, most=most, class_name=class_name, **wanted)
    columns = ("Sample", "Taken", "Device", "Version", "Rule", "Answer", "Label", "Split")
    empty = f"No sample matches. See `edgefleet capture show {model}`."
    emit(found, as_json, lambda: print_table(columns, map(_row, found), empty))
    if len(found) == most and not as_json:
        say(f"Those are the latest {most}. --limit shows more.")


@app.command()
def delete(
    model: Annotated[str | None, typer.Argument(help="With --device, it may be left out.")] = None,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[SAMPLE]...")] = None,
    device: Annotated[str | None, typer.Option(help="All from this device.")] = None,
    state: State = None,
    everything: Annotated[bool, typer.Option("--all", help="All of the model's.")] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase samples from the server and from later backups. Devices keep their own copies."""
    if not (device or (model and (ids or state or everything))) or (everything and ids):
        raise InputError("Give a model and its samples' ids, MODEL --all, or --device NAME.")
    client, wanted = connect(), {"device": device, "state": state, "everything": everything}
    plan = client.delete_samples(model, ids, dry_run=True, **wanted)
    if plan["samples"]:
        confirm(
            f"Samples to erase for good: {plan['samples']:,}, {plan['labelled']:,} with a label.",
            yes,
        )
    done = client.delete_samples(model, ids, **wanted)
    emit(done, as_json, lambda: say(f"Samples erased: {done['samples']:,}."))


def _row(it: Document) -> tuple[object, ...]:
    label = it["state"] if it["label"] is None else _in_words(it["label"], all_of_them=True)
    score = "" if it["score"] is None else f" ({it['score']:.2f})"
    where = it["id"], local_time(it["time"]), it["device"], it["version"], it["rule"]
    return *where, _in_words(it["predictions"]) + score, label, it["split"]


def _in_words(answer: list[Document], *, all_of_them: bool = False) -> str:
    found = (it for at, it in enumerate(answer) if all_of_them or it.keys() & _PLACES or not at)
    names = [it["label"] for it in found]
    if len(answer) == 1 and answer[0].get("values"):
        names = [f"{it:g}" for it in answer[0]["values"]]
    return name_some(names, MAX_NAMED) if names else "nothing"
