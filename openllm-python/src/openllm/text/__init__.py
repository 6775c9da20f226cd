"""All text handling, written once above the backends: tokenizers, chat templates, stops, and reply parsers."""
