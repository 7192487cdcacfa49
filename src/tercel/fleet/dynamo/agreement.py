"""What all the workers of one model must have in common, because the frontend keeps only one value of each."""

import json

from tercel.core.errors import LoadError
from tercel.core.hand_off import pairing_conflict
from tercel.core.info import EngineInfo
from tercel.protocol.fields import Object

PAIRING = "tercel_pairing"  # in a card's runtime data


def has_bigram_keys(info: EngineInfo) -> bool:
    """Whether the cache has bigram keys. This is the card's `enable_eagle`, by which the router hashes prompts."""
    return info.key_lookahead == 1


def check_partners(info: EngineInfo, cards: dict[str, Object]) -> None:
    """Raise unless this worker can pair with all workers of the other role, since Dynamo may pair any two."""
    for worker, card in cards.items():
        theirs = card["runtime_config"].get("runtime_data", {}).get(PAIRING, {})
        sides = (info.pairing, theirs) if info.config.disaggregation_mode == "prefill" else (theirs, info.pairing)
        if conflict := pairing_conflict(*sides):
            raise LoadError(f"cannot pair with worker {worker}: {conflict}")


def check_peers(info: EngineInfo, text_mode: bool, cards: dict[str, Object]) -> None:
    """Refuse to start beside a worker of the same model whose card differs from ours.

    The frontend would silently route by the wrong `enable_eagle`. After any other difference, it would send this
    worker no requests.
    """
    shared: list[tuple[str, object, str]] = [
        ("model_input", "Text" if text_mode else "Tokens", "--use-engine-tokenizer"),
        ("kv_cache_block_size", info.config.page_size, "--page-size"),
    ]
    if not text_mode:
        shared.append(("enable_eagle", has_bigram_keys(info), "kind of drafter"))
    for worker, card in cards.items():
        for name, ours, setting in shared:
            theirs = (card | card["runtime_config"]).get(name)
            if theirs != ours:
                raise LoadError(
                    f"worker {worker} serves {card['display_name']} with {name}={json.dumps(theirs)}, and this one has"
                    f" {json.dumps(ours)}. Dynamo keeps the first value that it sees, and would route by it. Use the"
                    f" same {setting}, or another --namespace and --served-model-name. If that worker was killed, its"
                    " card expires in about 10 seconds."
                )
