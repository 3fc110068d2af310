"""Flags in, results out: one short file a command."""
