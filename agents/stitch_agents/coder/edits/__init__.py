"""Applies a reply to a program's source, and refuses what it may not change. Free of torch."""
