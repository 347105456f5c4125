"""From a spec to a release."""
