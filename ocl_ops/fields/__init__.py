"""The kinds of field that a sample holds, and their Arrow columns."""
