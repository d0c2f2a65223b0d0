"""Folders of images, with their classes, label maps or flow."""
