"""Builds the manual as a site. `scripts/docs` runs it."""
