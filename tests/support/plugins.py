"""Plugins that a test writes for itself."""


def register_plugin(folder, group, **entries):
    """Gives entry points to any process that has `folder` on its path."""
    (about := folder / "test_plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 1\n")
    lines = "".join(f"{name} = {value}\n" for name, value in entries.items())
    (about / "entry_points.txt").write_text(f"[{group}]\n{lines}")
