"""The Grid's list of models: their files, which nodes hold each, and how a node comes to hold its part."""
