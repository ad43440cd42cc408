"""The ops, one family to a module. Private: use the names in `torchframes`."""
