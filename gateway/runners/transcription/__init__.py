"""What every transcriber shares: batching its encoder and its decoder, and making words of its tokens."""
