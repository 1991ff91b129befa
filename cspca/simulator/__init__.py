"""Synthetic men and the scanners that image them. No torch."""
