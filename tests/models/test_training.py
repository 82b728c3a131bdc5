"""Models traced in training mode give eager's losses, gradients and buffers."""

import copy

import pytest
import torch

from astfx.verification.values import difference
from benchmarks.recipes import build, call, text_call, tiny_config
from benchmarks.tracers import with_astfx


def training_step(model, made, losses_of):
    model.zero_grad()
    torch.manual_seed(1)  # dropout and the sampling of proposals must draw what eager draws
    losses = losses_of(copy.deepcopy(made).on(model))
    sum(losses.values()).backward()
    return losses, {name: p.grad for name, p in sorted(model.named_parameters()) if p.grad is not None}


def assert_trains_like_eager(model, calls, losses_of):
    eager = copy.deepcopy(model.train())
    graph = with_astfx(model, calls[0], strict=True)
    for made in calls:
        losses, gradients = training_step(graph, made, losses_of)
        expected_losses, expected_gradients = training_step(eager, made, losses_of)
        assert all(loss.isfinite() and loss > 0 for loss in expected_losses.values())
        assert not difference(losses, expected_losses)
        assert not difference(gradients, expected_gradients)
        assert not difference(model.state_dict(), eager.state_dict())


def test_bert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(tiny_config("bert"))
    calls = [text_call(2, 8), text_call(3, 12, padding=4)]
    for _, inputs in calls:
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert_trains_like_eager(model, calls, lambda output: {"loss": output.loss})


def annotated_images(*sizes_and_counts):
    images, targets = [], []
    for height, width, count in sizes_and_counts:
        corners = torch.rand(count, 2) * 10
        boxes = torch.cat([corners, corners + 20 + torch.rand(count, 2) * 15], dim=1)
        images.append(torch.rand(3, height, width))
        targets.append({"boxes": boxes, "labels": torch.randint(1, 4, (count,))})
    return call(images, targets)


def test_faster_rcnn():
    pytest.importorskip("torchvision")
    model = build("torchvision/fasterrcnn_mobilenet_v3_large_320_fpn").model
    calls = [
        annotated_images((60, 80, 2), (72, 52, 1)),
        annotated_images((50, 50, 0), (88, 64, 3)),  # an image with no objects takes a path of its own
    ]
    assert_trains_like_eager(model, calls, lambda losses: losses)
