"""One request's way through the front end: its key and limits, its model, its engine, and its trace."""
