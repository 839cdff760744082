"""The commands: a file for each, which parses, calls and prints."""
