"""Makes transformers round as Tercel does."""

from transformers import DynamicCache


def half_cache(kind=DynamicCache):
    """A cache that rounds KV to float16. Without it, a near tie between two experts could go either way."""

    class Rounding(kind):
        def update(self, keys, values, *others, **options):
            return super().update(keys.half().float(), values.half().float(), *others, **options)

    return Rounding()
