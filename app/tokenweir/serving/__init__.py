"""Which models there are, and where: the catalog, replicas and their health, loading and swapping."""
