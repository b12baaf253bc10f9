"""What became of every request: traces, reports on them, metrics and spans."""
