"""Wire formats. Each translates a body into a `GenerationRequest`, and that request's `Event`s into a reply.

The server, the router, the Dynamo worker, `tercel.Engine` and `tercel generate` share them. Start at `call.py`.
"""
