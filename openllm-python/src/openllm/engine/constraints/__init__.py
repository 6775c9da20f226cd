"""llguidance, in processes of its own: what it is given, and how it is kept from harming its caller."""
