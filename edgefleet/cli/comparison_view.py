"""How a release differs from an earlier one, as a person sees it in a terminal."""

from typing import Any

from edgefleet.cli.console import err, print_table, say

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


def warn_of_contents(release: dict[str, Any]) -> None:
    if warning := SAMPLES.get(release["carries_samples"]):
        err.print(warning)
    if any(it.get("has_code") for it in release.get("artifacts", ())):
        err.print("It holds Python code, so it goes only where agent.toml has allow_code = true.")
