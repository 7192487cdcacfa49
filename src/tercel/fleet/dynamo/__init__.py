"""Tercel as a worker of NVIDIA Dynamo. `launch` sets Dynamo's environment, so it comes before any import of it."""
