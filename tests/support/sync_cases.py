"""SyncBatchNorm beside one float64 batch norm over the joined batch. `check` runs inside each rank."""

import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import distributed, nn

from binpool.layers import SyncBatchNorm
from binpool.layers.sync import launching

from .layer_checks import channels_last, distance

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def sliced(tensor):
    """Some channels of a wider channels-last tensor, as `cat` hands back."""
    return channels_last(torch.cat([tensor, tensor], 1))[:, : tensor.shape[1]]


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "last": channels_last,
    "sliced": sliced,
    "reversed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
}


@dataclass(frozen=True)
class Case:
    shape: tuple = (6, 3, 5)  # of one sample
    batches: tuple = (3, 3, 3, 3)  # by rank
    layouts: tuple = ("contiguous",) * 4  # by rank
    gradient: str | None = None  # its layout, if not the input's
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)
    centre: float = 0.0
    apart: float = 1.0  # how far each rank's mean is from the last one's
    tolerance: float | None = None
    triton: bool = True
    steps: int = 2


LAST = ("last",) * 4
HALF, BFLOAT = torch.float16, torch.bfloat16

CASES = {
    "2-D": Case((6,)),
    "3-D": Case((6, 7)),
    "4-D": Case(),
    "5-D": Case((6, 2, 3, 4)),
    "3-D channels-last": Case((6, 7), layouts=LAST),
    "4-D channels-last": Case(layouts=LAST),
    "5-D channels-last": Case((6, 2, 3, 4), layouts=LAST),
    "one channel": Case((1, 3, 5)),
    "one position": Case((6, 1, 1)),
    "many channels": Case((600, 2)),
    "one value a rank": Case((6,), batches=(1, 1, 1, 1), tolerance=1e-2, options={"eps": 0.1}),
    "a layout for each rank": Case(layouts=("last", "contiguous", "sliced", "reversed")),
    "strided input": Case(layouts=("sliced", "reversed") * 2),
    "uneven batches": Case(batches=(1, 7, 2, 4)),
    "first rank empty": Case(batches=(0, 5, 0, 2)),
    "last rank empty": Case(batches=(4, 0, 3, 0), layouts=LAST),
    "empty rank in half": Case(batches=(0, 5, 3, 0), dtype=HALF),
    "no affine": Case(options={"affine": False}),
    "no affine, channels-last": Case(layouts=LAST, options={"affine": False}, batches=(2, 0, 1, 3)),
    "cumulative average": Case(options={"momentum": None}, steps=3),
    "other momentum and eps": Case(options={"momentum": 1, "eps": 0.5}),
    "untracked": Case(options={"track_running_stats": False}),
    "untracked half": Case(options={"track_running_stats": False, "affine": False}, dtype=HALF),
    "float16": Case(dtype=HALF),
    "bfloat16 channels-last": Case(layouts=LAST, dtype=BFLOAT),
    "float16 layer": Case(dtype=HALF, options={"dtype": HALF}),
    "bfloat16 layer, channels-last": Case(layouts=LAST, dtype=BFLOAT, options={"dtype": BFLOAT}),
    "float16 layer, count past its range": Case((2, 300, 300), dtype=HALF, options={"dtype": HALF}, steps=1),
    "float64": Case(dtype=torch.float64, options={"dtype": torch.float64}),
    "contiguous gradient": Case((70, 9, 8), layouts=LAST, gradient="contiguous", batches=(2, 1, 1, 1)),
    "contiguous gradient, 5-D half": Case((6, 2, 3, 4), layouts=LAST, gradient="contiguous", dtype=HALF),
    "contiguous gradient, no affine": Case(layouts=LAST, gradient="contiguous", options={"affine": False}),
    "channels-last gradient": Case(gradient="last"),
    "strided gradient": Case(layouts=("last", "contiguous") * 2, gradient="sliced"),
    "2-D strided gradient": Case((6,), gradient="reversed"),
    "without Triton": Case(layouts=LAST, gradient="contiguous", options={"momentum": None}, triton=False),
    # float32 itself holds 1e4 only to 5e-4. A sum of squares would be wrong in the first digit.
    "mean of 1e4": Case((4, 16, 16), centre=1e4, apart=0.3, tolerance=3e-3),
    "mean of 1e4, channels-last": Case((4, 16, 16), layouts=LAST, centre=1e4, apart=0.3, tolerance=3e-3),
}


def pair(channels, device, options=None, group=None):
    """Our layer, and the reference with the same random parameters."""
    options = options or {}
    ours = SyncBatchNorm(channels, process_group=group, device=device, **options)
    generator = torch.Generator().manual_seed(7)
    for parameter in ours.parameters():
        parameter.data.copy_(torch.randn(channels, generator=generator))
    reference = nn.BatchNorm1d(channels, **{**options, "dtype": torch.float64})
    reference.load_state_dict(ours.state_dict())
    return ours, reference


def draw(case, size, step):
    """Every rank's input and output gradient. They are correlated, so that no term is negligible."""
    generator = torch.Generator().manual_seed(step)
    inputs, gradients = [], []
    for rank, batch in enumerate(case.batches[:size]):
        noise, other = torch.randn(2, batch, *case.shape, generator=generator, dtype=torch.float64)
        inputs.append((noise + case.centre + case.apart * rank).to(case.dtype))
        gradients.append(((other + noise / 2 + 0.25) / 64).to(case.dtype))
    return inputs, gradients


def _expected(reference, inputs, gradients, rank):
    joined = torch.cat(inputs).double().requires_grad_()
    reference.zero_grad()
    output = reference(joined.reshape(*joined.shape[:2], -1)).view_as(joined)
    output.backward(torch.cat(gradients).double())
    batches = [len(input) for input in inputs]
    found = {"output": output.split(batches)[rank], "input": joined.grad.split(batches)[rank]}
    found |= {name: parameter.grad for name, parameter in reference.named_parameters()}
    return found | dict(reference.named_buffers())


def _actual(ours, input, gradient, group):
    output = ours(input.requires_grad_())
    parameters = dict(ours.named_parameters())
    input_gradient, *shares = torch.autograd.grad(output, [input, *parameters.values()], gradient)
    found = {"output": output, "input": input_gradient}
    for (name, parameter), share in zip(parameters.items(), shares, strict=True):
        assert share.dtype == parameter.dtype
        found[name] = share.double()
        distributed.all_reduce(found[name], group=group)
    return found | dict(ours.named_buffers())


def check(case, device, group=None):
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    ours, reference = pair(case.shape[0], device, case.options, group)
    layout = case.layouts[rank]
    for step in range(case.steps):
        inputs, gradients = draw(case, size, step)
        input = LAYOUTS[layout](inputs[rank].to(device, copy=True))
        gradient = LAYOUTS[case.gradient or layout](gradients[rank].to(device))
        with warnings.catch_warnings(), mock.patch.object(launching.triton, "failed", not case.triton):
            warnings.filterwarnings("error", "SyncBatchNorm")
            actual = _actual(ours, input, gradient, group)
        expected = _expected(reference, inputs, gradients, rank)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert (off := distance(actual[name], value)) <= (case.tolerance or TOLERANCE[case.dtype]), (
                name,
                off,
            )
        for result in (actual["output"], actual["input"]):
            assert result.dtype == case.dtype
            assert (result.movedim(1, -1) if layout in ("last", "sliced") else result).is_contiguous()
