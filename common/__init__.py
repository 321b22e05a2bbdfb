"""Errors, atomic files, threads and settings: utilities independent of text and models."""
