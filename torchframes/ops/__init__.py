"""The ops, one family to a folder. Private: use the names in `torchframes`."""
