"""From a model name to weights on a backend: the hub, checkpoint formats, quantisation, the packed cache."""
