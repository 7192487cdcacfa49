"""From flags to an engine that is ready for requests."""

from tercel.backends import Unsupported, create_backend
from tercel.cache.disk.privacy import check_folder
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.drafting.shape import DraftShape
from tercel.engine.assembly import build_loop
from tercel.engine.commands import Loop
from tercel.loader.memory import reporting_memory_errors
from tercel.loader.placement import Placement
from tercel.runner.device import choose_device, step_down
from tercel.runner.eager import build_eager_runner
from tercel.runner.loading import load_models


def build_engine(config: EngineConfig, progress: bool = False, rank_module: str | None = None) -> Loop:
    """Load the models and build a loop over them. `progress` shows the downloads and the loading on the terminal.

    `rank_module` replaces the main module of the further ranks' processes, and must call `ranks.run_rank`.
    """
    _check_before_loading(config)
    chosen = choose_device(config, progress)
    with reporting_memory_errors():
        try:
            return _build(chosen, progress, rank_module)
        except Unsupported as error:
            if config.device != "auto" or config.ranks > 1:  # other machines' ranks would not follow
                raise
            chosen = step_down(config, error)
        from tercel.backends.cuda.device import release_memory

        release_memory()  # outside the `except` block, where the error's traceback keeps the weights alive
        return _build(chosen, progress, rank_module)


def _build(config: EngineConfig, progress: bool, rank_module: str | None) -> Loop:
    # The GPU and the ranks need PyTorch, so they are imported only when they are used.
    if config.ranks > 1:
        try:
            from tercel.engine.ranks import start_ranks
        except ModuleNotFoundError as error:
            raise LoadError("several ranks need PyTorch: install Tercel with its `torch` extra") from error
        return start_ranks(config, progress, rank_module)
    if config.device == "cuda":
        from tercel.runner.graph.startup import start_graph_runner

        models, runner = start_graph_runner(config, progress)
        return build_loop(models.describe(runner.target.store.shape), models.tokenizer, runner)
    models = load_models(config, Placement(create_backend(config.device, config.threads)), progress)
    eager = build_eager_runner(models, models.allocate(models.pool_shape))
    try:
        return build_loop(models.describe(models.pool_shape), models.tokenizer, eager)
    except BaseException:
        eager.close()
        raise


def _check_before_loading(config: EngineConfig) -> None:
    """Raise for the bad flags that would otherwise show only after the weights have loaded."""
    if config.dp_size > 1:
        raise LoadError("--dp-size is not supported here: only `tercel serve` starts replicas")
    DraftShape.from_config(config)
    if config.prompt_cache_dir:
        check_folder(config.prompt_cache_dir)
    if config.kv_events_config is not None:
        from tercel.core.events_config import read_events_config

        read_events_config(config.kv_events_config)
