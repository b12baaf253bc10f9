"""The process that owns a device: it admits requests, batches their jobs into steps, and runs those."""
