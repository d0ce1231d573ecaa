"""What is computed in its own way on a CPU."""
