"""A format, worked out from the samples alone. Each result is a guess until it has passed the self-check."""
