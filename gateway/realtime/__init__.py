"""Calls. docs/architecture.md follows one spoken turn through these files."""
