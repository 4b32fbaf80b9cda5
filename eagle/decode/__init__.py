"""Speculative decoding: draft a tree, verify it in one pass, keep what the target would have written."""
