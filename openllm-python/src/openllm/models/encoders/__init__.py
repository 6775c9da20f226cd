"""The models that embed or rank text. Each family's file turns a config into a description."""
