"""Records how a user's own program builds and calls a module, as an inputs function."""
