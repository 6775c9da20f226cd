"""Images as callers give them, and their way to upright pixels."""
