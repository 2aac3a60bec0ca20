"""The wire APIs: each reads its requests and encodes the same events."""
