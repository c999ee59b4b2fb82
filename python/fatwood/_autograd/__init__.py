"""Gives the results of a compiled forward pass the place in autograd's graph that eager would give them."""
