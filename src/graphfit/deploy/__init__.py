"""What is done with a finished plan: export it, time it, and compare it with others."""
