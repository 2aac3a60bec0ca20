"""Which models there are, where their replicas are, and which of those a request goes to."""
