"""Tokenization, stop words and language detection."""
