"""What a call does with tensors, and what it gives back."""
