"""Architectures, written in the graph language, and the reading of their checkpoints."""
