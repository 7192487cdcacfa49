"""Driving prefill and decode loops by hand, as a router would."""

import dataclasses
import random

from tests.support.running import request, step

PROMPT = random.Random(0).choices(range(96), k=70)
DRAFTERS = ("NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3")


def ask(prompt=PROMPT, rid="r", **options):
    return request(prompt, rid, **{"max_new_tokens": 24, "temperature": 0.7, "sampling_seed": 5, **options})


def serve(loop, entry):
    answers = {}
    loop.add(entry)
    while not (entry.rid in answers and answers[entry.rid].finish):
        step(loop, answers)
    return answers[entry.rid]


def handed_off(prefill, entry):
    """The request as the decode worker gets it."""
    return dataclasses.replace(entry, hand_off=serve(prefill, entry.for_prefill()).last.hand_off)


def settle(*loops):
    for loop in loops:
        while loop.busy:
            step(loop, {})
        assert loop.load().held_tokens == 0
