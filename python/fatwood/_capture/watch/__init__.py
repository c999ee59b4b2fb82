"""What the Python of a call reads and changes."""
