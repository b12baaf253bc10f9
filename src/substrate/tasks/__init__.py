"""One folder for each kind of work: what its requests mean, and how its jobs become steps."""
