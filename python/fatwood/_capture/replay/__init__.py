"""Running a recording again, compiled."""
