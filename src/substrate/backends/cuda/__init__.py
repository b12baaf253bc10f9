"""Runs compiled programs on an NVIDIA GPU. Only `gpu.py` needs one: the rest also runs in Triton's interpreter."""
