"""EAGLE-1 and EAGLE-3 heads: config, module, unrolled forward pass, and the folder on disk."""
