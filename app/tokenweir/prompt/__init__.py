"""From a conversation to the ids of its prompt."""
