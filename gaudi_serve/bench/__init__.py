"""A load generator for any OpenAI server."""
