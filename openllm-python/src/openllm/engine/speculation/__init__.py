"""Guesses at the next tokens, which one step checks together. A wrong guess costs time and changes nothing."""
