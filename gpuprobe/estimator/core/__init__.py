"""What every way of sizing shares: the plan, the timeline, the allocator and the model states."""
