"""`omni-gateway bench`: a load test for any OpenAI-compatible server. It knows nothing of this one."""
