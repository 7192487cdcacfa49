"""KV pages, the radix tree over them, and leases."""
