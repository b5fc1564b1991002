"""The models that draft for a target: its MTP layer, an EAGLE-3 head, or a smaller model."""
