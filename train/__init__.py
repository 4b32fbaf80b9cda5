"""Fits a head to a target's features."""
