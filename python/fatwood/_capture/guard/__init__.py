"""What a later call must be like for a recording to apply to it."""
