"""The part of the server's layering that import-linter cannot see."""

import ast
from pathlib import Path

import edgefleet_server
from edgefleet_server.store import tables


def ways_to_the_database(source):
    """Finds each use of a session, and of a table's column, as in `Device.name == name`."""
    tree = ast.parse(source)
    table_classes = {
        name.asname or name.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(tables.__name__)
        for name in node.names
    }
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and (
            node.attr in ("db", "database", "look_up")
            or ast.unparse(node) == "work.rows"
            or ast.unparse(node.value) in table_classes
        )
    ]


def test_the_api_and_the_dashboard_leave_the_database_to_the_layers_below():
    root = Path(edgefleet_server.__file__).parent
    assert "work.db" in ways_to_the_database((root / "devices/inventory.py").read_text())
    paths = [*root.glob("api/**/*.py"), *root.glob("dashboard/**/*.py")]
    found = {path.name: uses for path in paths if (uses := ways_to_the_database(path.read_text()))}
    assert paths
    assert found == {}
