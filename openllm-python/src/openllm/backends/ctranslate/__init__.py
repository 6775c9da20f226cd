"""The ctranslate backend: a Hugging Face checkpoint, converted once and run by CTranslate2."""
