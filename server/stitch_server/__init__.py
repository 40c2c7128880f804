"""The two clients: the command line and the language server. Neither imports torch or user code."""
