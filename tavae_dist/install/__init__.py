"""The installer of the package's dependencies. It runs before they exist, so it imports none."""
