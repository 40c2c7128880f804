"""The process that does one job: its entry point, and the template that it is forked from."""
