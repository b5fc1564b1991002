"""Mixture-of-experts routing, and the latent MoE's tail."""
