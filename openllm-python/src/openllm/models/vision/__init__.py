"""The image towers of the fused runner, and how each family prepares an image."""
