"""One runner for each kind of work. It admits, batches and streams the jobs of every family of that kind."""
