"""State-space layers: Mamba-2's convolution, scan and gated norm."""
