"""The protocols. Each only translates to and from the node's one call."""
