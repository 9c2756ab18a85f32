"""Tiny diffusers models of each family. A builder returns the model and the arguments of one call."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

diffusers = pytest.importorskip("diffusers")

CONDITIONAL = {
    "block_out_channels": (8, 16),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}


def build_unet(**options):
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        downsample_padding=0,
        **options,
    )
    return model, {"sample": torch.randn(2, 3, 4, 6), "timestep": torch.tensor([10, 500])}


def build_sd15(size=(5, 3), **options):
    up_block_types = ("UpBlock2D", "CrossAttnUpBlock2D")
    model = diffusers.UNet2DConditionModel(**CONDITIONAL, up_block_types=up_block_types, **options)
    context = torch.randn(1, 3, 8)
    return model, {"sample": torch.randn(1, 4, *size), "timestep": torch.tensor(10), "encoder_hidden_states": context}


def build_sdxl():
    return build_sd15((4, 4), use_linear_projection=True, resnet_time_scale_shift="scale_shift")


def build_controlnet():
    model = diffusers.ControlNetModel(**CONDITIONAL, conditioning_embedding_out_channels=(4, 4))
    return model, {**build_sd15((4, 4))[1], "controlnet_cond": torch.randn(1, 3, 8, 8)}


def build_vae():
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        sample_size=8,
    )
    return model, {"sample": torch.randn(1, 3, 6, 4)}


def build_dit():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=4, num_embeds_ada_norm=4)
    indices = torch.tensor([1, 3])
    return model, {"hidden_states": torch.randn(2, 4, 4, 4), "timestep": indices, "class_labels": indices}


def build_sd3(**options):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16, "pos_embed_max_size": 4}
    model = diffusers.SD3Transformer2DModel(
        4, in_channels=4, num_layers=2, joint_attention_dim=8, pooled_projection_dim=8, **sizes, **options
    )
    return model, {**make_text_arguments(), "hidden_states": torch.randn(2, 4, 4, 4)}


def build_sd35():
    return build_sd3(qk_norm="rms_norm", dual_attention_layers=(0,))


def build_flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=2, axes_dims_rope=(2, 2, 4), **sizes
    )
    positions = {"img_ids": torch.randint(4, (5, 3)), "txt_ids": torch.zeros(3, 3)}
    return model, {**make_text_arguments(), **positions, "hidden_states": torch.randn(2, 5, 4)}


def build_wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 4}
    model = diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=1, **sizes)
    # Peaked attention, as in a trained model. Queries and keys are where Wan's own code rounds more than once.
    torch.nn.init.constant_(model.blocks[0].attn1.norm_q.weight, 4)
    torch.nn.init.normal_(model.blocks[0].scale_shift_table[:, 2], mean=3)  # the gate of self-attention
    arguments = {"hidden_states": torch.randn(2, 4, 2, 2, 4), "encoder_hidden_states": torch.randn(2, 3, 8)}
    return model, {**arguments, "timestep": torch.tensor([10, 500])}


def build_qwen_image():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.QwenImageTransformer2DModel(in_channels=4, out_channels=1, num_layers=1, **sizes)
    return model, {
        "hidden_states": torch.randn(2, 4, 4),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "encoder_hidden_states_mask": torch.tensor([[True, True, True], [True, True, False]]),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_shapes": [[(1, 2, 2)]] * 2,
    }


def make_text_arguments():
    timestep = torch.tensor([0.25, 0.5])
    return {
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": timestep,
    }


BUILDERS = {
    build.__name__.removeprefix("build_"): build
    for build in (
        *(build_unet, build_sd15, build_sdxl, build_controlnet, build_vae, build_dit),
        *(build_sd3, build_sd35, build_flux, build_wan, build_qwen_image),
    )
}


def make_model(name, device):
    model, arguments = BUILDERS[name]()
    with torch.no_grad():
        for parameter in model.parameters():  # norms start as the identity, and ControlNet's outputs as zero
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval().to(device), tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)


def cast_arguments(arguments, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, arguments)


@torch.no_grad()
def run_model(model, arguments):
    return tree_leaves(model(**arguments, return_dict=False))


def assert_same_outputs(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)
