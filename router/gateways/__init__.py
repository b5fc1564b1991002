"""The ways in: HTTP and gRPC, and the keys that admit a client."""
