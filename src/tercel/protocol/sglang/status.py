"""The replies of /server_info and /model_info, and of `Engine.get_server_info` and `Engine.get_model_info`."""

from dataclasses import asdict

from tercel.core.info import EngineInfo
from tercel.core.output import Load
from tercel.core.version import __version__
from tercel.protocol.fields import Object
from tercel.protocol.sglang.generate import WEIGHT_VERSION


def model_info(info: EngineInfo) -> Object:
    return {
        "model_path": info.config.model_path,
        "served_model_name": info.config.model_path,
        "tokenizer_path": info.config.model_path,
        "is_generation": True,
        "preferred_sampling_params": None,
        "weight_version": WEIGHT_VERSION,
        "load_format": "safetensors",
        "disaggregation_mode": info.config.disaggregation_mode,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": info.model_type,
        "architectures": [info.architecture],
    }


def _rank_state(info: EngineInfo, load: Load) -> Object:
    state = {
        "effective_max_running_requests_per_dp": info.config.max_running_requests,
        "memory_usage": {"token_capacity": info.max_total_tokens},
        "load": asdict(load),
    }
    if load.verify_count:
        state["avg_spec_accept_length"] = 1 + load.accepted_drafts / load.verify_count
    return state


def server_info(info: EngineInfo, load: Load) -> Object:
    return asdict(info.config) | {
        "status": "ready",
        "version": __version__,
        "context_length": info.context_length,
        "max_total_num_tokens": info.max_total_tokens,
        "max_req_len": info.room,
        "max_req_input_len": info.room - 1,
        "instruction_set": info.instruction_set,
        "numerics_fingerprint": info.numerics_fingerprint,
        "disaggregation_pairing": None if info.config.disaggregation_mode == "null" else info.pairing,
        "drafter_reason": info.drafter_reason,
        "drafter_advice": info.drafter_advice,
        "kv_events": info.kv_events,
        "internal_states": [_rank_state(info, rank) for rank in load.ranks or [load]],
    }
