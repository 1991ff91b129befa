"""Recognising a model that was trained elsewhere, and turning it into a bundle's weights."""
