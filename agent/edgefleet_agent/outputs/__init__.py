"""The cameras' events on disk, and their way to the site's own programs. It needs no server."""
