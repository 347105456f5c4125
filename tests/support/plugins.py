"""Plugins that a test writes for itself."""


def register_plugin(folder, group, distribution="test_plugin", **entries):
    """Gives entry points to any process that has `folder` on its path."""
    (about := folder / f"{distribution}-1.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
    lines = "".join(f"{name} = {value}\n" for name, value in entries.items())
    (about / "entry_points.txt").write_text(f"[{group}]\n{lines}")
