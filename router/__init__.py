"""The HTTP and gRPC gateways, placement and failover. Nothing here imports torch."""
