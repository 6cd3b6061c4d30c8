"""What the server keeps for its users."""
