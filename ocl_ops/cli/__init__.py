"""What scripts print and draw."""
