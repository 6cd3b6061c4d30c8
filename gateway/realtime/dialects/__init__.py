"""The protocols that clients speak. Each translates its messages to commands, and events to its messages."""
