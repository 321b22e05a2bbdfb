"""Readers, the tokenizer, the vocabulary and the packed corpus."""
