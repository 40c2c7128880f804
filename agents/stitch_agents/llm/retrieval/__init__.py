"""Finds passages for the Planner and the Verifier, in Stitch's notes and the user's documents."""
