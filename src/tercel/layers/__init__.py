"""The parts that models are made of. Each has a config, which knows its needs before any weights are read."""
