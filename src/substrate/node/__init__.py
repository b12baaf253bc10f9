"""One machine: its resident models, and the worker that feeds its device."""
