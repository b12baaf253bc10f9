"""One file or folder for each kind of work: what its requests mean, and what its jobs ask of the device.

`contract` is all that the front end knows of them. They share `media`, which reads files, and `tokenizer`.
"""
