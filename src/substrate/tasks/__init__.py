"""One file or folder for each kind of work: what its requests mean, and what its jobs ask of the device.

`contract` is all that the node knows of them. They share `runners`, which make steps, and `media`, which reads files.
"""
