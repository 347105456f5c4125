"""`edgefleet sample export` and `sample import`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefleet.cli.console import JsonFlag, emit, err, say
from edgefleet.cli.login import connect
from edgefleet.cli.options import DeviceName
from edgefleet.cli.sample import ClassName, Rule, Site, State, Version
from edgefleet_common.wording import name_some

app = typer.Typer()

EXAMPLES, REASONS = 3, 10


@app.command()
def export(
    model: str,
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder, or an earlier export.")],
    form: Annotated[
        str | None,
        typer.Option(
            "--format", help="folders, table, coco or yolo. By default, as suits the task."
        ),
    ] = None,
    device: DeviceName = None,
    site: Site = None,
    class_name: ClassName = None,
    rule: Rule = None,
    version: Version = None,
    state: State = None,
    split: Annotated[str | None, typer.Option(help="train, validation or test.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write samples into a folder for training or labelling, divided by their splits."""
    from edgefleet.samples.exporting import export_samples

    wanted: dict[str, Any] = {"device": device, "site": site, "class_name": class_name}
    wanted |= {"rule": rule, "version": version, "state": state, "split": split}
    with err.status("Exporting") as status:
        done = export_samples(
            connect(),
            model,
            out,
            form=form,
            progress=lambda count: status.update(f"Exporting: {count:,}"),
            **wanted,
        )
    emit(done, as_json, lambda: _show_export(done))


@app.command("import")
def import_(
    model: str,
    path: Annotated[
        Path, typer.Argument(help="A labelling tool's export: a file, folder or .zip.")
    ],
    tool: Annotated[
        str | None, typer.Option(help="Who or what made the labels. By default, their form.")
    ] = None,
    reviewed: Annotated[
        bool, typer.Option("--reviewed", help="A person checked every sample, even the unchanged.")
    ] = False,
    new_classes: Annotated[
        bool, typer.Option("--new-classes", help="Take classes that the model does not have.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would change.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Take labels that were made elsewhere, as in Label Studio or CVAT."""
    from edgefleet.samples.importing import import_labels

    done = import_labels(
        connect(),
        model,
        path,
        tool=tool,
        reviewed=reviewed,
        new_classes=new_classes,
        dry_run=dry_run,
    )
    emit(done, as_json, lambda: _show_import(done))


def _show_export(done: dict[str, Any]) -> None:
    splits = ", ".join(f"{done[it]:,} {it}" for it in ("train", "validation", "test", "unlabelled"))
    say(f"Samples in {done['folder']}, as {done['format']}: {splits}.")
    if done["partly_labelled"]:
        say(f"Of the unlabelled, {done['partly_labelled']:,} have a label that lacks its places.")
    if done["hidden"]:
        say(f"The device hid parts of {done['hidden']:,}. See `limits` in samples.ndjson.")
    if (prelabels := Path(done["folder"], "prelabels")).is_dir():
        say(f"Predictions for a labelling tool are in {prelabels}.")


def _show_import(done: dict[str, Any]) -> None:
    say(
        f"{'Would label' if done['dry_run'] else 'Labelled'}: {done['labelled']:,}. "
        f"Unchanged: {done['unchanged']:,}. Passed over: {len(done['passed_over']):,}."
    )
    by_reason = defaultdict(list)
    for it in done["passed_over"]:
        by_reason[it["reason"]].append(Path(it["name"]).name)
    for reason, names in sorted(by_reason.items(), key=lambda it: -len(it[1]))[:REASONS]:
        say(f"{name_some(names, EXAMPLES)}: {reason}")
