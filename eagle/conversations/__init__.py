"""Conversations, from the files and shapes that people have."""
