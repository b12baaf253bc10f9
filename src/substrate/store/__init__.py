"""SQLite files: their formats, the thread that writes to each, and the rows that a Grid shares."""
