"""From a rendered job to its result: legs, budgets, forced calls and mends."""
