"""Moves tensors between the judge and the candidate's process."""
