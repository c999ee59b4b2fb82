"""What Fatwood needs to know of the machine and the process. Importing it does not import PyTorch."""
