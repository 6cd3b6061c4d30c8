"""Wyoming, the protocol by which Home Assistant hears and speaks, over the same pipelines as the routes."""
