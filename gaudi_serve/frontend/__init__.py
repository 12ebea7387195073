"""A request's life outside the engine, shared by `Pipeline` and the HTTP routes.

    SamplingParams, Conversation ──Frontend──▶ Job ──▶ a Generation for each choice ◀──▶ Engine

A `Generation` turns its tokens into text, and a `ReplyParser` splits that text into reasoning,
content and tool calls.
"""
