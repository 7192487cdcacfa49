"""Tercel as a worker of NVIDIA Dynamo. Dynamo reads its environment on import, so `launch` sets that first."""
