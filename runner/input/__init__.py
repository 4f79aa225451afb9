"""From a file to requests: readers, the rows, and their prompts."""
