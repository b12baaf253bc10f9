"""What every node has a copy of, by way of NATS: the register's records, and the rows of traces and usage."""
