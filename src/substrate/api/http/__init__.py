"""What the routes over HTTP share: the guard before them, reading a request, and writing a reply."""
