"""What Fatwood has done and can do here, told to people: `fatwood.explain` and `fatwood doctor`."""
