"""What is kept on disk: versioned databases, the cache of built files, and backups."""
