"""Compares two commits by their SASS, their launches and the CPU's bits. See docs/testing.md."""
