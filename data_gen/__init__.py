"""Conversations to answers to features."""
