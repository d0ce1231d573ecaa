"""What is computed from a frozen backbone's features in closed form, and checked by cross-validation."""
