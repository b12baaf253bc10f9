"""Turns a graph into a native program: lower, fuse, plan memory, emit C, build, and pack the weights."""
