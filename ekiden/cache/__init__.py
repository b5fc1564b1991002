"""The cache: its layout, its budget, who owns its blocks, and its bytes."""
