"""The protocols. Each only translates to and from the node's one call.

The files here are for every protocol, and `app` is the table of routes. `http/` is for all routes over HTTP.
Each other folder is a protocol, or a group of routes.
"""
