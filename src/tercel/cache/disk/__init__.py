"""The prompt cache on disk: its files, and the threads that write and read them."""
