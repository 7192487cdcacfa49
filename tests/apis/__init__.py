"""The Messages and Responses APIs, and keep-alives, through the vendors' own SDKs."""
