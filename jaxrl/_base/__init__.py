"""Errors, checks, files, records, counters and keys: nothing about learning."""
