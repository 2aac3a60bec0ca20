"""JSON Schema, held against JSON text that is still arriving. Synchronous, and free of I/O."""
