"""From results to files: the folder, the journal, the summary and the copies."""
