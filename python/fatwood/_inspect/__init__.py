"""What Fatwood has done, told to people: reports, profiles and logs."""
