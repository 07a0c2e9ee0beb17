"""The command, and `verify`."""
