"""Runs compiled programs on an NVIDIA GPU. Only `card.py` needs one: the rest also runs in Triton's interpreter."""
