"""What other libraries need in order to accept Fatwood."""
