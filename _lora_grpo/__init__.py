"""Machinery that the top-level modules use and that a researcher seldom edits. No name in here is a promise."""
