"""One reply from start to end: legs, budgets, forced calls and failover."""
