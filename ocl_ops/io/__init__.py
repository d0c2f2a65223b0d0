"""Paths, listings and object stores. Nothing here needs Ray."""
