"""The decoder, and the way from a published checkpoint to its weights."""
