"""The page at `/`, and the routes that feed it. They are no part of the public API."""
