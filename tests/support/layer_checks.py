"""Comparing binpool's layers with their namesakes."""

import copy

import torch

from binpool import layers

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def distance(actual, expected):
    """Relative, in norm. NaN counts as far."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-6)).nan_to_num(nan=9.0).item()


def on_cudnn(records=None):
    records = layers.plans() if records is None else records
    print(*records, sep="\n")  # shown when a test fails
    return bool(records) and all(record.plan.startswith("cudnn") for record in records)


def train_step(model, *inputs):
    output = model(*inputs)
    output.backward(torch.ones_like(output))
    return output


def results(module, inputs, **options):
    """The output, every gradient and the buffers after one pass. The output's gradient is always the same."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    module.zero_grad()
    output = module(*inputs, **options)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    output.backward(gradient.to(output))
    found = {"output": output} | {f"input {index}": tensor.grad for index, tensor in enumerate(inputs)}
    found |= {name: value.grad for name, value in module.named_parameters() if value.requires_grad}
    return found | dict(module.named_buffers())


def assert_same_results(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert distance(actual[name], value) <= tolerance, name


def assert_like_torch(module, *inputs, passes=2, reference=None, tolerance=None, **options):
    """`module`, converted and on the device, matches float64 on the CPU in the first pass and once tuned."""
    reference = (reference or copy.deepcopy(module)).cpu().double()
    ours = layers.convert(module).cuda()
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    for _ in range(passes):
        expected = results(reference, [tensor.cpu().double() for tensor in inputs], **options)
        actual = results(ours, [tensor.cuda() for tensor in inputs], **options)
        assert_same_results(actual, expected, tolerance)
    return actual


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
