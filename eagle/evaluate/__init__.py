"""Measuring a head, and reporting on it."""
