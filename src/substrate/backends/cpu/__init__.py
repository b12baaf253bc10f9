"""Runs compiled programs on this machine's processors."""
