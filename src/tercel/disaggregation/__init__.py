"""Prefill and decode in different workers: hand-offs, and the transport that moves their KV pages."""
