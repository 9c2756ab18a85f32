"""Which of `ddpm_fast.bench.cases` run at which sizes. The device is the GPU if there is one."""

import torch

from ddpm_fast.bench.cases import Setup, build_cases

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

POLICY, LATENT, CIFAR, IMAGES = (1, 16, 2), (1, 4, 64, 64), (128, 3, 32, 32), (16, 3, 256, 256)
VIDEO, VIDEOS = (1, 16, 21, 90, 160), (8, 16, 21, 90, 160)

EVERY_OP = tuple(build_cases(Setup(POLICY)))
CORE = ("p_step", "q_sample", "p_step_given", "q_sample_given")


def format_shape(shape):
    return "x".join(map(str, shape))


def _expand_suite(section, ops, setups, threads=None, compiled=True):
    return [(section, op, setup, threads, compiled) for setup in setups for op in ops]


def _make_setup(shape, dtype=F32, **options):
    return Setup(shape, dtype, DEVICE, **options)


IRREGULAR_SETUPS = [
    _make_setup((7, 5, 97, 131)),
    _make_setup((50_001, 7)),
    _make_setup((1, 3, 2048, 2048)),
    _make_setup((32, 4, 64, 64), layout="channels_last"),
    _make_setup((32, 4, 64, 61), layout="strided"),
    _make_setup((32, 4, 64, 64), model_dtype=BF16),
    _make_setup((32, 4, 64, 64), F16),
]

OTHER_OPS = [op for op in EVERY_OP if op not in CORE]
LARGE = VIDEOS if DEVICE.type == "cuda" else CIFAR  # in the quick suite

# (section of the report, op, setup, threads, whether torch.compile is included)
SUITES = {
    "quick": _expand_suite("core", CORE[:2], [_make_setup(LATENT), _make_setup(LARGE, BF16)])
    + _expand_suite("core", CORE[2:], [_make_setup(LATENT), _make_setup(LARGE, BF16)], compiled=False)
    + _expand_suite("ops", ["vlb_term"], [_make_setup(LATENT)])
    + _expand_suite("ops", OTHER_OPS, [_make_setup(LARGE, BF16)], compiled=False),
    "full": _expand_suite(
        "core",
        CORE,
        [_make_setup(shape, d) for d in (F32, BF16) for shape in (POLICY, LATENT, CIFAR, IMAGES, VIDEO, VIDEOS)],
    )
    + _expand_suite(
        "ops", OTHER_OPS, [_make_setup(POLICY), _make_setup(CIFAR), _make_setup(CIFAR, BF16), _make_setup(IMAGES)]
    )
    + _expand_suite(
        "ops", ["trainer"], [_make_setup(LATENT), _make_setup((16, *LATENT[1:]))]
    )  # 16 is the default batch of diffusers' trainer
    + _expand_suite("irregular", (*CORE, "vlb_term"), IRREGULAR_SETUPS)
    + _expand_suite("irregular", (*CORE, "vlb_term"), [_make_setup(CIFAR)] * (DEVICE.type == "cpu"), threads=1),
}
SECONDS = {"quick": 0.05, "full": 0.3}  # per implementation
