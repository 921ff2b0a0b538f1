"""The SQLite history of results, and the result cache built on it."""
