"""gRPC: our own service, the Open Inference Protocol, health checking and reflection."""
