"""What a stage starts from, is fed and optimises."""
