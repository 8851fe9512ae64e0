"""The types that outside decoders and tokenizers import."""
