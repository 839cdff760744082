"""The terminal browser. Each of its views is the output of one command line."""
