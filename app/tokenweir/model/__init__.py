"""A model's vocabulary, template and defaults, and where they come from."""
