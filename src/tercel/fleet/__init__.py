"""Many workers behind one address: the router, and the worker for NVIDIA Dynamo."""
