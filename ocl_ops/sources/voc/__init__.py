"""Pascal VOC, and the exports that follow its layout."""
