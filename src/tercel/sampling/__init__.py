"""From logits to tokens: penalties, grammars, sampling and logprobs."""
