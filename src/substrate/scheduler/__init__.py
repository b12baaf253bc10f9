"""Decides what the device does next. It has no I/O, no clock and no model."""
