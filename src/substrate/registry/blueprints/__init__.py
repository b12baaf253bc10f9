"""From a source to a model: one file for each kind of source, and the process that does their slow work."""
