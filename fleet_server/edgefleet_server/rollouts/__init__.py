"""Taking a release to devices, wave by wave."""
