"""Loads the model under test: its class, example inputs and submodules. Runs the user's code."""
