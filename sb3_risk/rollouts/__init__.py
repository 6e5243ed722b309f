"""From an env to whole episodes: adapters, the collector, the buffer and the bridge to callbacks."""
