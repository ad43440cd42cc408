"""What joins the ops to sources of frames. Private: use the names in `torchframes`."""
