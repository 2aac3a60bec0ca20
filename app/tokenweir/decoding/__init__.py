"""From token ids to events. Synchronous, and free of I/O."""
