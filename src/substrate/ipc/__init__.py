"""How the server's processes talk: typed messages over a Unix socket, with large arrays in shared memory."""
