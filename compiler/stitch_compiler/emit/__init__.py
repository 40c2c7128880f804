"""Writes a planned graph as the text of a pair."""
