"""From episodes to a gradient: settings, advantages, scores, exploration and the warm-up."""
