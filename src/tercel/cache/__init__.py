"""The KV cache: groups of equal layers, their stores and pages, the radix tree over the pages, and leases."""
