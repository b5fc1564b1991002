"""Mixture-of-experts (MoE) routing, and the latent MoE's tail."""
