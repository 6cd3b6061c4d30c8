"""Replies to a conversation, from a chat model, a cascade or a duplex model."""
