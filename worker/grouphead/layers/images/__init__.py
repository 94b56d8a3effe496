"""Layers that work on the pixels of an image, and the windows that they slide over it."""
