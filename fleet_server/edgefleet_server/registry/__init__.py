"""Published releases, and the forms in which they travel."""
