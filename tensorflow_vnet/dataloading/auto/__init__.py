"""Training on patches: measuring a task, planning, the cache, and drawing patches from it."""
