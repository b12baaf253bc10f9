"""Our own routes over HTTP, but for the admin's."""
