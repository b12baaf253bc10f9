"""Labelling texts, the tokens in them, and images."""
