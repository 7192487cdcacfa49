"""The loop that schedules, runs and settles steps, and the ways to reach it."""
