"""The algorithms. `episodic` holds what those that optimise the episode return have in common."""
