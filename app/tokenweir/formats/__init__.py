"""Formats as data files, and finding the one that a template uses."""
