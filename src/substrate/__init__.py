"""Substrate."""
