"""Sequences as one row in which each common prefix appears once, and the way back. Nothing here needs transformers."""
