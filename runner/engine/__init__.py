"""The loop, its scheduler and its block pool."""
