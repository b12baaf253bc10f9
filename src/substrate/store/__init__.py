"""Versioned SQLite."""
