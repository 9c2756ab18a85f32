"""Denoisers and a VAE decoder at their published sizes, with random weights, for `patch(model, layers=True)`.

Each function takes a device and returns a `ModelCall`. On the meta device it allocates nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.libraries import import_library


class ModelCall(NamedTuple):
    model: nn.Module
    arguments: dict[str, Any]

    def run(self):
        output = self.model(**self.arguments)
        return output if isinstance(output, torch.Tensor) else output[0]


def make_vae_decoder(device):
    """SDXL's, for one image of 1024²."""
    vae = _build_model(
        "AutoencoderKL",
        device,
        torch.bfloat16,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return _make_call(vae.decoder, {"sample": (1, 4, 128, 128)})


def make_cifar10(device):
    """The layout of google/ddpm-cifar10-32, in float32 at batch 64."""
    unet = _build_model(
        "UNet2DModel",
        device,
        torch.float32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return _make_call(unet, {"sample": (64, 3, 32, 32)}, timestep=torch.tensor(500, device=device))


def make_sd15(device):
    """512², guided."""
    unet = _build_model("UNet2DConditionModel", device, torch.float16, cross_attention_dim=768)
    shapes = {"sample": (2, 4, 64, 64), "encoder_hidden_states": (2, 77, 768)}
    return _make_call(unet, shapes, timestep=torch.tensor(500, device=device))


def make_sdxl(device):
    """1024², guided."""
    unet = _build_model(
        "UNet2DConditionModel",
        device,
        torch.float16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, 10),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    conditions = _make_call(unet, {"text_embeds": (2, 1280), "time_ids": (2, 6)}).arguments
    shapes = {"sample": (2, 4, 128, 128), "encoder_hidden_states": (2, 77, 2048)}
    return _make_call(unet, shapes, timestep=torch.tensor(500, device=device), added_cond_kwargs=conditions)


def make_dit(device):
    """DiT-XL/2, 512², guided."""
    model = _build_model("DiTTransformer2DModel", device, torch.float16, out_channels=8, sample_size=64)
    timestep, class_labels = torch.tensor([[500, 500], [207, 1000]], device=device)
    return _make_call(model, {"hidden_states": (2, 4, 64, 64)}, timestep=timestep, class_labels=class_labels)


def make_sd3(device):
    """SD3 medium, 1024², guided."""
    sizes = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192}
    model = _build_model("SD3Transformer2DModel", device, torch.float16, **sizes)
    shapes = {
        "hidden_states": (2, 16, 128, 128),
        "encoder_hidden_states": (2, 333, 4096),
        "pooled_projections": (2, 2048),
    }
    return _make_call(model, shapes, timestep=torch.full((2,), 500.0, device=device))


def make_flux(device):
    """FLUX.1 schnell, 1024², with 512 text tokens."""
    model = _build_model("FluxTransformer2DModel", device, torch.bfloat16)
    shapes = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096), "pooled_projections": (1, 768)}
    positions = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0)).to(device)
    timestep, text_positions = torch.full((1,), 0.5, device=device), torch.zeros(512, 3, device=device)
    return _make_call(model, shapes, timestep=timestep, img_ids=positions, txt_ids=text_positions)


def make_wan(device, latent_frame_count=21):
    """Wan 2.1 1.3B, 832×480, 81 frames."""
    sizes = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
    model = _build_model("WanTransformer3DModel", device, torch.bfloat16, **sizes)
    for name, parameter in model.named_parameters():  # as `from_pretrained` does
        if not set(model._keep_in_fp32_modules).isdisjoint(name.split(".")):
            parameter.data = parameter.data.float()
    shapes = {"hidden_states": (1, 16, latent_frame_count, 60, 104), "encoder_hidden_states": (1, 512, 4096)}
    return _make_call(model, shapes, dtype=torch.bfloat16, timestep=torch.full((1,), 500, device=device))


def make_qwen_image(device):
    """1024², with 128 text tokens."""
    model = _build_model("QwenImageTransformer2DModel", device, torch.bfloat16)
    shapes = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 128, 3584)}
    return _make_call(model, shapes, timestep=torch.full((1,), 0.5, device=device), img_shapes=[[(1, 64, 64)]])


MODELS = {
    make.__name__.removeprefix("make_"): make
    for make in (
        *(make_vae_decoder, make_cifar10, make_sd15, make_sdxl),
        *(make_dit, make_sd3, make_flux, make_wan, make_qwen_image),
    )
}


def _build_model(class_name, device, dtype, **config):
    """Parameters are created in `dtype`: Qwen-Image in float32 would not fit an 80 GB GPU."""
    cls, default_dtype = getattr(import_library("diffusers"), class_name), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            return cls(**config).eval()
    finally:
        torch.set_default_dtype(default_dtype)


def _make_call(model, shapes, dtype=None, **arguments):
    weight = next(model.parameters())
    options = {"device": weight.device, "dtype": dtype or weight.dtype}
    return ModelCall(model, {name: torch.randn(shape, **options) for name, shape in shapes.items()} | arguments)
