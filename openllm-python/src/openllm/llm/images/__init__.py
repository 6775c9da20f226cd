"""From a rendered chat with images, to the token ids and the arrays that a backend takes."""
