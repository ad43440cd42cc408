"""`preprocess`: frames to the input of a model."""
