"""Images for any model that transformers knows, beside whichever runner computes its text."""
