"""Plain data that every layer shares: requests, steps, configuration and errors."""
