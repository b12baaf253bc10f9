"""Which models there are and where: the catalog, their sources, and which of them are in memory."""
