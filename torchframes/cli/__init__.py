"""The command line. Its flags are public, and its code is not."""
