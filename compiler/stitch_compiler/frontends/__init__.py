"""Captures a module as a functional graph, with its sizes, source lines and fingerprint."""
