"""Rows in, results out: readers, the journal and resuming, and the summary."""
