"""The forms of `codec="fast"`, which docs/store-format.md specifies."""
