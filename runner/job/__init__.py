"""One job from start to end: its config, its loop, and resuming it."""
