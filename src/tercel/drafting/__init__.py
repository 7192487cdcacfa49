"""Drafters, and the planner that decides how much drafting pays."""
