"""Networks, input and workflows behind the cspca MONAI bundles."""
