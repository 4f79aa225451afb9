"""A job: reading rows, keeping results, and reporting."""
