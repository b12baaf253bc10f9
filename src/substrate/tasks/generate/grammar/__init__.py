"""Holds an answer to a JSON schema, or to the calls of some tools, with a mask on each sample request."""
