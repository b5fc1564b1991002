"""What every process needs. Nothing here imports torch."""
