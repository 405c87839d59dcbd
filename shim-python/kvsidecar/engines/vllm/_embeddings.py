"""Leaves `enable_mm_embeds` as the operator set it. vLLM turns it on for any connector that loads.

That lets every client send embeddings for the model to take unchecked, which our loads have no use for.
"""

from vllm.config import VllmConfig

from kvsidecar.engines._layer import hooks

# It travels with the configuration to the engine's other processes, which turn the option on again.
_AS_SET = "_kvsidecar_enable_mm_embeds"


def restore_for_caller() -> None:
    """Call it when vLLM asks for a connector's class, as it does while it completes its configuration."""
    if config := hooks.find_caller(lambda owner: isinstance(owner, VllmConfig)):
        restore(config)


def restore(config: VllmConfig) -> None:
    media = config.model_config and config.model_config.multimodal_config
    if not media or (config.ec_transfer_config and config.ec_transfer_config.is_ec_consumer):
        return
    if not hasattr(media, _AS_SET):
        arguments = hooks.find_caller(lambda owner: hasattr(type(owner), "create_engine_config"))
        if arguments is None:
            return
        setattr(media, _AS_SET, bool(arguments.enable_mm_embeds))
    if not getattr(media, _AS_SET):
        media.enable_mm_embeds = False
        media.allow_missing_mm_embeddings = False
