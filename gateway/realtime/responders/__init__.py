"""What answers the caller: a chat model or cascade, a voice that reads aloud, or a duplex model."""
