"""A training set in shards: how it is cut, in what order they are read, and how they are made and stored."""
