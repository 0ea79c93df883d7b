"""Checks and times the contenders on a case."""
