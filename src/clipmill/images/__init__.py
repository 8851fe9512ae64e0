"""Decoding, cropping, blurring and encoding pictures, without torch."""
