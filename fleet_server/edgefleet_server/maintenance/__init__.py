"""Work on the server itself: backups, moving its stores, certificates and tidying."""
