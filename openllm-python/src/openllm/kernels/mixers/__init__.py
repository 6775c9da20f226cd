"""What carries information between the tokens of a sequence."""
