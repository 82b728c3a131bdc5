"""Loops whose length or exit depends on the inputs, as models write them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree

case = Cases()
LABELLED = [(x, torch.arange(len(x)) % 3) for x in (POSITIVE, NEGATIVE, MIXED)]


@case
def list_changed_while_walked(x):
    items = [1, 2, 3, 4]
    for item in items:
        if item == len(x):
            items.remove(item)
    return items


@case
def else_is_skipped_by_an_exit(x):
    for _ in range(2):
        try:
            if x.sum() > 20:
                break
            if x.sum() < 0:
                continue
        except KeyError:
            pass
        else:
            x += 1
    else:
        x *= 2
    return x


@case.on(*LABELLED)
def loss_per_class(x, labels):
    losses, total, count = {}, 0.0, 0
    for label in labels.unique():
        rows = x[labels == label]
        if len(rows) < 2:
            continue
        total += rows.var(0).mean()
        count += 1
        losses[f"class_{label.item()}"] = total.item()
    return total / count if count else torch.tensor(0.0), losses


@case.on(*LABELLED)
def mining_pairs(x, labels):
    distances, found = torch.cdist(x, x), []
    for i in range(len(x)):
        others = [j for j in range(len(x)) if labels[j] != labels[i]]
        if not others:
            continue
        found.append(distances[i, random.choice(others)] + distances[i][others].min())
    return sum(found) / len(found)


@case.on(*LABELLED)
def grouping_by_label(x, labels):
    groups = {}
    for row, label in zip(x, labels.tolist()):
        groups.setdefault(label, []).append(row)
    return [torch.stack(groups[key]).mean(0) for key in sorted(groups, key=lambda key: -len(groups[key]))]


@case
def sinkhorn(x):
    kernel, u, error = x.sigmoid(), torch.ones(len(x)), float("inf")
    for step in range(100):
        previous = u
        u = 1 / (kernel @ (1 / (kernel.T @ u)))
        error = (u - previous).abs().sum().item()
        if error < 1e-3:
            break
    return u, step


@case
def dynamic_programme(x):
    n, m = x.shape
    table = [[0.0] * (m + 1) for _ in range(n + 1)]
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            table[i][j] = x[i - 1, j - 1] + min(table[i - 1][j], table[i][j - 1])
    return table[-1][-1]


@case
class BeamSearch(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 4)

    def forward(self, x):
        beams, done = [([0], 0.0)], []
        for row in x:
            candidates = []
            for tokens, score in beams:
                values, indices = (row + self.embedding(torch.tensor(tokens[-1]))).log_softmax(0).topk(2)
                candidates += [(tokens + [i], score + v) for v, i in zip(values.tolist(), indices.tolist())]
            beams = sorted(candidates, key=lambda beam: beam[1], reverse=True)[:2]
            done.extend(beam for beam in beams if beam[0][-1] == 3)
        return beams, done


@case
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        mask, result = F.one_hot(chosen, 3).permute(2, 1, 0), torch.zeros_like(x)
        for index in mask.sum((1, 2)).nonzero():
            rank, rows = torch.where(mask[index[0]])
            result.index_add_(0, rows, self.experts[index](x[rows]) * weights[rows, rank, None])
        start, pieces = 0, []
        for expert, count in zip(self.experts, chosen[:, 0].bincount(minlength=3).tolist()):
            if count == 0:
                continue
            pieces.append(expert(x[start : start + count]))
            start += count
        return result, torch.cat(pieces)


@case.on(([POSITIVE, MIXED],), ([NEGATIVE, POSITIVE],))
def results_per_image(images):
    counts, results = [len(image) for image in images], []
    for boxes in torch.cat(images).split(counts):
        keep = torch.where(boxes[:, 0] > 0)[0]
        if keep.numel() == 0:
            results.append({"boxes": boxes.new_empty(0, 4)})
            continue
        results.append({"boxes": boxes[keep], "best": boxes[keep].amax(1).argmax().item()})
    return results


@case
def greedy_suppression(x):
    order, keep = x[:, 0].argsort(descending=True), []
    while order.numel() > 0:
        best = order[0]
        keep.append(best.item())
        order = order[1:][(x[order[1:]] - x[best]).norm(dim=1) > 2.1]
    return torch.tensor(keep)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
