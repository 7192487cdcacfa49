"""Gemma 4's text models, and their assistant."""
