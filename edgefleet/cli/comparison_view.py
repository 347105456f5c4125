"""How a release differs from an earlier one, as a person sees it in a terminal."""

from typing import Any

from edgefleet.cli.console import err, print_table, say
from edgefleet_common.wording import name_some
from edgefleet_ota.manifest import scene_notice

SHOWN_IDS, SHOWN_SITES = 5, 10
SAMPLES = {
    True: "Its known answers are real samples of its data, and go to every device that gets it.",
    None: "Edgefleet 0.1.0 built it, so its known answers may be real samples of its data.",
}


def show_comparison(found: dict[str, Any]) -> None:
    say(f"{found['new']} against {found['old']}:")
    rows = [
        (it["subject"], "" if it["subject"] == "spec" else it["outcome"], it["sentence"])
        for it in found["checks"]
    ]
    print_table(("Compared", "Verdict", "Evidence"), rows)
    say("")
    show_sites(found["sites"])


def show_sites(sites: list[dict[str, Any]]) -> None:
    if not sites:
        return
    rows = [
        (
            it["site"],
            f"{it['samples']} on {'its devices' if it['on_devices'] else 'the server'}"
            + f", {it['hidden']} partly hidden" * bool(it["hidden"]),
            f"{it['old']:.1%}",
            f"{it['new']:.1%}",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * share for share in (it["new"] - it["old"], *it["interval"]))
            ),
            it["better"],
            it["worse"],
            it["verdict"],
        )
        for it in sites
    ]
    columns = ("Site", "Samples", "Old", "New", "Change (95%)", "Now right", "Now wrong", "Verdict")
    print_table(columns, rows)
    say("")
    changed = [
        f"Now {word} at {it['site']}: {name_some(it[key], SHOWN_IDS, total=it[count])}"
        for it in sites[:SHOWN_SITES]
        for word, key, count in (("wrong", "lost", "worse"), ("right", "gained", "better"))
        if it[key]
    ]
    for line in [*changed, ""] if changed else ():
        say(line)


def warn_of_contents(release: dict[str, Any]) -> None:
    if warning := SAMPLES.get(release["carries_samples"]):
        err.print(warning)
    if scenes := max((it.get("scenes", 0) for it in release.get("artifacts", ())), default=0):
        err.print(scene_notice(scenes))
    if any(it.get("has_code") for it in release.get("artifacts", ())):
        err.print("It holds Python code, so it goes only where agent.toml has allow_code = true.")
