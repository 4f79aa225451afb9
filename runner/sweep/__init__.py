"""Many jobs from one command: each in a process of its own, and then one table that compares them."""
