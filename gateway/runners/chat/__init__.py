"""What every chat family shares: prompts, replies, and the runner that steps them on the engine."""
