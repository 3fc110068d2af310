"""A forward pass as named arrays, as a ranking of heads, and as a page."""
