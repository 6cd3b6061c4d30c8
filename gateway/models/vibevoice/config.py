"""The configuration and the names of the weights, in Microsoft's layout and in transformers', and random stand-ins."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import VibeVoiceConfig

from gateway.engine.loader import Size, decoder_sizes
from gateway.errors import SetupError

# The original draws the scale of its sampling noise with a deviation of `fix_std` over this.
_STD_DIVISOR = 0.8

_RENAMES = {
    r"speech_scaling_factor": "latent_scaling_factor",
    r"speech_bias_factor": "latent_bias_factor",
    r"connector\.fc1\.": "connector.linear_1.",
    r"connector\.norm\.": "connector.act.",
    r"connector\.fc2\.": "connector.linear_2.",
    r"acoustic_connector\.": "multi_modal_projector.",
    r"prediction_head\.": "diffusion_head.",
    r"t_embedder\.mlp\.0\.": "timestep_proj.fc1.",
    r"t_embedder\.mlp\.2\.": "timestep_proj.fc2.",
    r"final_layer\.linear\.": "final_layer.linear_2.",
    r"final_layer\.adaLN_modulation\.1\.": "final_layer.linear_1.",
    r"adaLN_modulation\.1\.": "linear.",
    r"acoustic_tokenizer\.": "audio_tower.",
    r"semantic_tokenizer\.encoder\.": "semantic_tokenizer_encoder.",
    r"mixer\.conv\.conv\.conv\.": "mixer.conv.",
    r"head\.conv\.conv\.": "head.conv.",
}


def read(folder: Path) -> VibeVoiceConfig:
    """Reads config.json in Microsoft's layout or in transformers'. Both have the same `model_type`."""
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        if "text_config" in settings:
            return VibeVoiceConfig.from_dict(settings)
        return _from_original(settings)
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{folder} does not hold VibeVoice 1.5B or 7B in a published layout: {error!r}") from None


def _from_original(settings: dict[str, Any]) -> VibeVoiceConfig:
    """Converts Microsoft's configuration to transformers'."""
    text, head = settings["decoder_config"], settings["diffusion_head_config"]
    return VibeVoiceConfig(
        text_config=text,
        audio_config=_codec_config(settings["acoustic_tokenizer_config"]),
        semantic_model_config=_codec_config(settings["semantic_tokenizer_config"]),
        diffusion_head_config={
            "num_hidden_layers": head["head_layers"],
            "intermediate_size": int(head["head_ffn_ratio"] * text["hidden_size"]),
            "rms_norm_eps": head["rms_norm_eps"],
        },
    )


def renames(config: VibeVoiceConfig) -> dict[str, str]:
    """Maps Microsoft's weight names to transformers'.

    Each is a regular expression, applied to the result of those before it.
    """
    names = dict(_RENAMES)
    for stage in range(max(len(config.audio_config.depths), len(config.semantic_model_config.depths))):
        name = f"conv_layers.{stage - 1}" if stage else "stem"
        names[rf"downsample_layers\.{stage}\.0\."] = names[rf"upsample_layers\.{stage}\.0\."] = f"{name}."
        names[rf"stages\.{stage}\."] = f"{name}.stage."
    return names


def _codec_config(codec: dict[str, Any]) -> dict[str, Any]:
    """Converts a codec's configuration from Microsoft's names to transformers'."""
    return {
        "hidden_size": codec["vae_dim"],
        "num_filters": codec["encoder_n_filters"],
        "depths": [int(depth) for depth in codec["encoder_depths"].split("-")],
        "downsampling_ratios": codec["encoder_ratios"][::-1],
        "rms_norm_eps": codec["layernorm_eps"],
        "vae_std": codec["fix_std"] / _STD_DIVISOR,
    }


def for_random_weights(source: str, size: Size) -> VibeVoiceConfig:
    """A configuration for random weights.

    At full size, 7B if `source` names it, or else 1.5B. The codecs' and the head's defaults are the published.
    """
    codec = {}
    if size == "tiny":
        sizes, is_tied = (64, 128, 2, 4, 2, 512), True
        codec = {"num_filters": 4, "downsampling_ratios": [8, 20, 20], "depths": [2, 2, 2, 2], "hidden_size": 16}
    elif any(name in Path(source).name.lower() for name in ("7b", "large")):
        sizes, is_tied = (3584, 18944, 28, 28, 4, 152064), False
    else:
        sizes, is_tied = (1536, 8960, 28, 12, 2, 151936), True
    return VibeVoiceConfig(
        text_config=decoder_sizes(*sizes) | {"tie_word_embeddings": is_tied, "rope_theta": 1e6},
        audio_config=dict(codec),
        semantic_model_config={"hidden_size": 128} | codec,
        diffusion_head_config={"intermediate_size": 3 * sizes[0]},
    )


def adjust_random(name: str, weight: Tensor) -> None:
    """Scales down the random weights of the decoder's head and of the diffusion head's conditioning."""
    if "audio_tower.decoder.head" in name:  # To make noise about as loud as speech.
        weight.mul_(0.02)
    # If a frame depended strongly on the one before, rounding errors would grow until its batch could be heard.
    if "diffusion_head.cond_proj" in name:
        weight.mul_(0.1)
