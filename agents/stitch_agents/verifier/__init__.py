"""Builds, checks and times a candidate against its reference. docs/verification.md explains how."""
