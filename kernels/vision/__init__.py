"""The kernels of vision towers, which work on packed images."""
