"""Tars in which the files that share a name up to its first dot are one sample."""
