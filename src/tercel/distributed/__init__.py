"""Several ranks as one engine: collectives, expert and tensor parallelism, and lock-step passes."""
