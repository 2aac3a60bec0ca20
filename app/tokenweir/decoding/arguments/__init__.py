"""Readers that turn each way of writing arguments into JSON text, as it arrives."""
