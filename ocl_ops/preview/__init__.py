"""Samples and batches as pictures."""
