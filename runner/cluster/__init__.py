"""A job's runners as Ray actors. Nothing here loads Ray until a job with `cluster=ray` needs its workers."""
