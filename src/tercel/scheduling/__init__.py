"""Admission, chunked prefill and retraction."""
