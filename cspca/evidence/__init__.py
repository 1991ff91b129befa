"""The evidence head's inputs, training and outputs."""
