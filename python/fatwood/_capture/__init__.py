"""The front end of `fatwood.compile`. docs/capture.md says what it guarantees, and how it works."""
