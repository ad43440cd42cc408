"""The command line: flags and printing, over the library's public names. Its code is private."""
