"""A job's runners as Ray actors. Only `connection`, `checkpoints`, `actor` and `pool` import Ray."""
