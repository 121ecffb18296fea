"""Memory that is promised to running jobs, and the queue for it."""
