"""A package, so that its fleet stops when its tests end."""
