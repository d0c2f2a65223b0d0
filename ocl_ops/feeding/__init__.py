"""Batches for a model."""
