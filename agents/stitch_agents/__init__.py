"""The Planner, the Coder and the Verifier, and the worker processes that they run in."""
