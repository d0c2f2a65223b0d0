"""Readers: each turns a dataset on disk into a Ray Dataset of samples."""
