"""State-space (SSM) layers: Mamba-2's causal convolution, selective scan and gated norm."""
