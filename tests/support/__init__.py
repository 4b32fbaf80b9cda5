"""Tiny models, scripted drafters and stand-in servers that the tests share."""
