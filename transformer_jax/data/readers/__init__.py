"""Users' files as lines, documents and tables."""
