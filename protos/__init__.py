"""The public gRPC API and the internal protocol. `scripts/stubs` generates the Python files."""
