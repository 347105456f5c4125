"""The HTTP routes. They check and convert; the work is done in the other packages."""
