"""Models as users write them, each with calls at other sizes and on other arms. The first call is the example."""

import bisect
import collections
import copy
import dataclasses
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}


def program(*shapes, make=torch.randn):
    """Each shape gives three calls, at different scales. A list of shapes stands for several arguments."""

    def calls():
        torch.manual_seed(0)
        scales = [(1, 0), (4, 1), (0.3, -0.4)] if make is torch.randn else [(1, 0)] * 2
        return [
            tuple(make(each) * scale + shift for each in (shape if isinstance(shape, list) else [shape]))
            for shape in shapes
            for scale, shift in scales
        ]

    def register(model):
        def build():
            torch.manual_seed(1)
            return model().eval() if isinstance(model, type) else model

        PROGRAMS[model.__name__] = build, calls
        return model

    return register


def tokens(shape):
    return torch.randint(1, 7, shape)


SEQUENCES = (4, 2, 3), (1, 1, 3), (7, 3, 3)
ROWS = (4, 3), (1, 3), (9, 3)

# Lists that loops append to


@program(*SEQUENCES)
class StackedCells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(3, 3), nn.LSTMCell(3, 3)])

    def forward(self, x):
        states, outputs = [None] * len(self.cells), []
        for step in x.unbind(0):
            for at, cell in enumerate(self.cells):
                states[at] = cell(step, states[at])
                step = states[at][0]
            outputs.append(step)
        return torch.stack(outputs, 1), states


@program(*SEQUENCES)
class BothDirections(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 3)

    def forward(self, x):
        h, forward, backward = x.new_zeros(x.size(1), 3), [], []
        for t in range(len(x)):
            h = self.cell(x[t], h)
            forward += [h]
        for t in reversed(range(len(x))):
            h = self.cell(x[t], h)
            backward.insert(0, h)
        return torch.stack([torch.cat(pair, -1) for pair in zip(forward, backward)]), torch.stack(forward[::-1])


@program(*SEQUENCES)
def one_step_slices(x):
    h, outputs = torch.zeros_like(x[:1]), []
    for t in range(x.size(0)):
        h = torch.tanh(h + x[t : t + 1])
        outputs.append(h.squeeze(0))
    return torch.stack(outputs), outputs[-1], outputs[0], len(outputs)


@program(*ROWS)
def chunks_of_any_length(x):
    pieces = [x[start : start + 4].softmax(0) for start in range(0, len(x), 4)]
    return torch.cat(pieces), torch.cat([piece - piece.mean() for piece in x.split(2)]), len(pieces)


@program(*ROWS)
def chunks_by_count(x):
    return torch.cat([piece.cumsum(0) for piece in x.chunk(3)])


@program(*ROWS)
def filtered_rows(x):
    kept = [row for row in x if row.sum() > 0]
    if not kept:
        return x.new_zeros(0, 3)
    return torch.stack(kept) / len(kept)


@program(*ROWS)
def rows_of_different_lengths(x):
    found = []
    for row in x:
        found.append({"values": row[row > 0], "count": int((row > 0).sum())})
    values = [each["values"] for each in found]
    padded = nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=-1.0)
    return torch.cat(values), padded, torch.tensor([each["count"] for each in found])


@program(*ROWS)
def nested_loops(x):
    scores = []
    for i in range(len(x)):
        for j in range(i + 1):
            scores.append(x[i] @ x[j])
    return torch.stack(scores), sum(scores), max(scores)


@program(*SEQUENCES)
def list_of_lists(x):
    return torch.stack([torch.stack([cell.sum() * i for cell in row]) for i, row in enumerate(x)])


@program(*ROWS)
def recurrence_on_the_list(x):
    values = [x[0], x[0] * 2]
    for row in x[1:]:
        values.append(values[-1] * 0.5 + values[-2] * row)
    return torch.stack(values[1:])


@program(*ROWS)
def list_filled_by_index(x):
    values = [x[0]] * len(x)
    for t in range(1, len(x)):
        values[t] = values[t - 1] + x[t]
    return torch.stack(values)


@program(*ROWS)
def sliding_window(x):
    window, means = collections.deque(maxlen=3), []
    for row in x:
        window.append(row)
        means.append(torch.stack(list(window)).mean(0))
    return torch.stack(means)


@program(*ROWS)
def history_without_a_bound(x):
    history = []
    while x.abs().max() > 0.5:
        x = x / 2
        history.append(x.norm().item())
    return x, torch.tensor(history), len(history)


@program(*ROWS)
def split_by_counts(x):
    counts = (x > 0).sum(1).tolist()
    return torch.stack([piece.sum() for piece in x[x > 0].split(counts)])


@program(*ROWS)
def conditional_appends(x):
    parts = []
    for k in range(3):
        if x[:, k].sum() > 0:
            parts.append(x[:, k] * k)
    return torch.stack(parts).mean(0) if parts else x[:, 0]


@program((9,), (1,), (14,))
def collapsed_repeats(x):
    labels, previous = [], None
    for label in x.abs().long().tolist():
        if label != previous and label != 0:
            labels.append(label)
        previous = label
    return torch.tensor(labels, dtype=torch.long)


@program(*ROWS)
def best_path(x):
    score, pointers = x[0], []
    for row in x[1:]:
        score, best = (score[:, None] + torch.eye(3)).max(0)
        score = score + row
        pointers.append(best)
    path = [int(score.argmax())]
    for best in reversed(pointers):
        path.append(int(best[path[-1]]))
    path.reverse()
    return torch.tensor(path)


# Tensors that grow or shrink


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project, self.head = nn.Embedding(7, 4), nn.Linear(4, 12), nn.Linear(4, 7)

    def step(self, ids, past):
        q, k, v = self.project(self.embed(ids)).chunk(3, -1)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        return self.head(F.scaled_dot_product_attention(q, k, v))[:, -1], (k, v)


@program((2, 3), (1, 1), (3, 6), make=tokens)
class DecodingWithACache(Decoder):
    def forward(self, ids):
        past, finished = None, torch.zeros(len(ids), dtype=torch.bool)
        for _ in range(12 - ids.size(1)):
            logits, past = self.step(ids if past is None else ids[:, -1:], past)
            chosen = logits.argmax(-1).masked_fill(finished, 0)
            ids = torch.cat([ids, chosen[:, None]], 1)
            finished |= chosen % 3 == 0
            if finished.all():
                break
        return ids


@program((1, 3), (1, 1), (1, 12), make=tokens)
class DecodingIntoAList(Decoder):
    def forward(self, ids):
        output = ids[0].tolist()
        while len(output) < 9:
            token = self.step(torch.tensor([output[-4:]]), None)[0].argmax().item()
            if token in (0, 5):
                break
            output.append(token)
        return torch.tensor(output)


@program((1, 3), (1, 1), (1, 5), make=tokens)
class BeamSearch(Decoder):
    def forward(self, ids):
        scores = torch.zeros(1)
        for _ in range(ids.size(1) + 1):
            candidates = scores[:, None] + self.step(ids, None)[0].log_softmax(-1)
            scores, best = candidates.view(-1).topk(3)
            ids = torch.cat([ids[best // 7], (best % 7)[:, None]], 1)
        return ids[scores.argmax()], scores


@program((6, 2), (1, 2), (11, 2))
def suppression_by_hand(points):
    order, keep = points[:, 0].argsort(descending=True), []
    while order.numel() > 0:
        keep.append(order[0])
        if order.numel() == 1:
            break
        distance = (points[order[1:]] - points[order[0]]).norm(dim=1)
        order = order[1:][distance > 1]
    return torch.stack(keep)


@program(*ROWS)
def joined_onto_an_empty_tensor(x):
    found = torch.empty(0)
    for row in x:
        found = torch.cat([found, row[None] * 2])
    return found


@program(*ROWS)
def halved_until_short(x):
    while x.size(0) > 2:
        x = F.avg_pool1d(x.t(), 2).t()
    return x


@program(*ROWS)
def only_the_active_rows(x):
    result, active = torch.zeros_like(x), torch.arange(len(x))
    for step in range(10):
        x = x * 0.6
        done = x.norm(dim=1) < 0.5
        result[active[done]] = x[done] + step
        x, active = x[~done], active[~done]
        if len(active) == 0:
            break
    return result


# Values whose type depends on the path


@program(*ROWS, (0, 3))
def total_from_zero(x):
    total, count = 0, 0
    for row in x:
        if row.max() > 0:
            total += row.sum()
            count += 1
    return total / max(count, 1)


@program(*ROWS)
def best_so_far(x):
    best, lowest = None, float("inf")
    for row in x:
        if (cost := row.abs().sum()) < lowest:
            best, lowest = row, cost
    return x[0] if best is None else best, lowest


@program(*ROWS)
def optional_mask(x):
    mask = None if (x > -1).all() else x @ x.t() > -1
    causal = mask is None and len(x) > 1
    return F.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=mask, is_causal=causal)


@program(*ROWS)
def mode_chosen_by_data(x):
    mode = "nearest" if x.sum() > 0 else "linear"
    dim = 0 if x.mean() > 0.5 else 1
    return F.interpolate(x[None], scale_factor=2, mode=mode)[0].sum(dim)


@program(*ROWS)
def squeezed_indices(x):
    return x[(x[:, 0] > 0).nonzero().squeeze()].sum(), x.sum(1, keepdim=True).squeeze().mean()


@program(*ROWS)
def rank_by_data(x):
    y = x.sum() if x.sum() > 0 else x
    return (y * 2).mean()


@dataclasses.dataclass
class Track:
    position: torch.Tensor
    age: int = 0
    speed: torch.Tensor | None = None


@program(*ROWS)
def carried_object(x):
    track, totals = Track(x[0]), {"hits": 0}
    for row in x:
        if (row - track.position).norm() < 2:
            track.speed = row - track.position
            track.age += 1
            totals["hits"] += 1
        else:
            track = Track(row)
    return {"position": track.position if track.speed is None else track.position + track.speed, **totals}, track.age


# Layers that the input selects


@program(*ROWS)
class RoutedToExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        weights, chosen = x.softmax(1).topk(2)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, slots = torch.where(chosen == number)
            out.index_add_(0, rows, self.experts[number](x[rows]) * weights[rows, slots, None])
        return out, torch.stack([self.experts[row.argmax()](row) for row in x])


@program(*ROWS)
class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))

    def forward(self, x):
        seen = []
        for depth, layer in enumerate(self.layers):
            x = layer(x) * 2
            seen.append(x)
            if x.softmax(-1).max() > 0.8:
                return x, depth, torch.stack(seen)
        return x, -1, torch.stack(seen)


@program(*ROWS)
class AsManyLayersAsRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.rates = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), [0.5, 1.0, 1.5]

    def forward(self, x):
        for at in range(len(x)):
            x = self.layers[at % 3](x) * self.rates[min(at, 2)]
        return x


# Writes


@program(*SEQUENCES)
def written_through_views(x):
    out = torch.zeros_like(x)
    first, flat = out[:, 0], out.view(-1)
    for t in range(len(x)):
        first[t] = x[t, 0] + flat.sum()
        if x[t].sum() > 0:
            out[t, -1] += 1
    return out, first


@program(*ROWS)
def written_after_a_branch(x):
    y = x + 1
    z = y if x.sum() > 0 else y * 2
    z += 1
    return y, z


@program(*ROWS)
def written_after_a_loop(x):
    y = z = x + 0
    while z.abs().max() > 2:
        z = z / 2
    z.relu_()
    return y, z


@program(*ROWS)
def written_and_then_replaced(x):
    first = h = x[0].clone()
    for row in x:
        h += row
        h = h * 0.5
    return first, h


@program(*ROWS)
def counter_in_a_tensor(x):
    steps = torch.zeros((), dtype=torch.long)
    while steps < len(x):
        steps += 2
        x = x.roll(1, 0)
    return x, steps


@program(*ROWS)
def reshaped_in_place(x):
    y = x * 2
    y.unsqueeze_(0)
    return y.transpose_(1, 2) + y


@program((4, 4), (1, 1), (3, 5))
def table_of_distances(x):
    table = torch.zeros(x.size(0) + 1, x.size(1) + 1)
    for i in range(1, x.size(0) + 1):
        for j in range(1, x.size(1) + 1):
            table[i, j] = x[i - 1, j - 1].abs() + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table


# Python on sizes and on numbers from tensors


@program((4, 3), (1, 3), (9, 6))
def arithmetic_on_sizes(x):
    n, width = x.shape
    padded = 2 ** math.ceil(math.log2(n))
    scale = n**-0.5 + math.sqrt(width) + round(n / 2) + abs(3 - n) + (n in (1, 2)) + np.sqrt(width)
    return F.pad(x, (0, -width % 4, 0, padded - n)) * scale, divmod(n, 2), math.gcd(n, width), int(n * 0.6)


@program(*ROWS)
def tensors_as_numbers(x):
    count = (x[:, 0] > 0).sum()
    limit = min(x.max().item(), 1)
    head = x[:count].sum(0) + x.topk(count.clamp(min=1), 0).values.sum(0)
    return head * limit, torch.zeros(count), torch.arange(count), 0 in x.long(), x[[0, len(x) // 2]]


@program(*ROWS)
def message_with_a_size(x):
    label = f"{len(x)} rows"
    assert x.shape[1:] == (3,), f"got {x.shape}"
    if x.isnan().any():
        raise ValueError("not a number in " + label)
    return x * {1: 2.0, 4: 3.0}.get(len(x), 1.0)


@program(*ROWS)
def numpy_on_constants(x):
    table = torch.from_numpy(np.cumprod(1 - torch.linspace(0.1, 0.5, 5).numpy()))
    for rate in table:
        x = x * rate
    return x


@program(*ROWS)
def sorted_by_data(x):
    order = sorted(range(3), key=lambda k: x[:, k].sum().item())
    return x[:, order], torch.tensor(sorted(x[:, 0].tolist(), reverse=True))


@torch.fx.wrap
def clipped(x, limits, mode="max"):
    if x.abs().max() > limits[mode] and len(x) > 1:
        return x / x.abs().max(), True
    return x, False


@program(*ROWS)
def wrapped_function(x):
    y, was_clipped = clipped(x, {"max": 1.5})
    return y + was_clipped


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round() if x.abs().max() > 1 else x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@program(*ROWS)
def function_with_its_own_gradient(x):
    return Rounded.apply(x) + 1


@program(*ROWS)
def modes_and_finally(x):
    try:
        with torch.no_grad(), torch.profiler.record_function("part"):
            y = torch.utils.checkpoint.checkpoint(lambda t: t.sin() if t.sum() > 0 else t, x, use_reentrant=False)
    finally:
        x = x + 1
    return x + y


@program(*ROWS)
def mapped_over_rows(x):
    return torch.vmap(lambda row: row.outer(row) + x.sum())(x)


@program(*ROWS)
class TablesKeptBySize(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.length, self.table = {}, 0, None

    def forward(self, x):
        if len(x) not in self.tables:
            self.tables[len(x)] = torch.arange(len(x))[:, None]
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)).sin()[:, None]
        return x + self.tables[len(x)] + self.table[: len(x)]


@program(*ROWS)
def distinct_labels(x):
    seen, total = set(), x[0]
    for label, row in zip(x.argmax(1).tolist(), x):
        if label not in seen:
            seen.add(label)
            total = total + row
    return total, len(seen), torch.tensor(sorted(set(x.long().flatten().tolist())))


@program(*ROWS)
def neighbours_and_buckets(x):
    steps = torch.stack([b - a for a, b in itertools.pairwise(torch.cat([x, x[:1]]))])
    return steps * [1.0, 2.0, 3.0][bisect.bisect([2, 8], len(x))]


@program((2, 3), (1, 1), (4, 2))
def priors_for_each_cell(x):
    height, width = x.shape
    centres = [[(j + 0.5) / width, (i + 0.5) / height] for i, j in itertools.product(range(height), range(width))]
    return torch.tensor(centres) * x.reshape(int(np.prod(x.shape)), 1)


@program(*ROWS)
class OlderHabits(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.settings = nn.Linear(3, 3), {"scales": [1, 2]}

    def forward(self, x):
        self.linear.to(x.device)
        settings = copy.deepcopy(self.settings)
        settings["scales"].append(len(x))
        return self.linear(x) * sum(settings["scales"]) + x.new(x.size()).zero_() + torch.Tensor(x.shape).fill_(1)


@program(*ROWS)
def error_that_is_raised_again(x):
    try:
        assert len(x) < 100
        return x.view(-1)[0]
    except (AssertionError, IndexError) as error:
        raise ValueError(" ".join(["bad shape", str(tuple(x.shape)), repr(error)])) from error


# Lists whose tensors differ in several sizes

IMAGES = (2, 7, 5), (1, 2, 9), (3, 1, 1)


@program(*IMAGES)
def tiles(x):
    bands = []
    for i in range(0, x.size(1), 3):
        bands.append(torch.cat([x[:, i : i + 3, j : j + 2].cumsum(1) for j in range(0, x.size(2), 2)], 2))
    return torch.cat(bands, 1)


@program(*IMAGES)
def detections_of_each_image(x):
    found = []
    for at, rows in enumerate(x):
        rows = rows[rows[:, 0] > 0]
        if len(rows):
            found.append(torch.cat([torch.full((len(rows), 1), float(at)), rows[:, :2] + rows[:, 2:4].sum()], 1))
    return torch.cat(found) if found else x.new_zeros(0, 3)


@program(*IMAGES)
def crops_read_back(x):
    crops = list(x.split(2, 2))
    for i in range(x.size(1)):
        crops.append(x[:, i:, : i + 1])
    total = crops.pop().sum(2)[:, 0]
    for crop in reversed(crops[1:] + crops[::2]):
        total = total / 2 + crop.cumsum(1)[:, -1, 0] * crop.size(2) + crop[:, 0, -1]
    return total


@program(*ROWS)
def pairs_taken_apart(x):
    sums, both = zip(*[(row.sum(), [row[: at + 1], at]) for at, row in enumerate(x)])
    pieces, positions = zip(*both)
    return torch.stack(sums), torch.cat(pieces[::-1]), torch.tensor(positions)


@program(*SEQUENCES)
def list_filled_from_the_end(x):
    returns = [None] * len(x)
    for t in reversed(range(len(x))):
        returns[t] = x[t] if t == len(x) - 1 else x[t] + 0.9 * returns[t + 1]
    return torch.stack(returns, 1)


@program(*SEQUENCES)
def lists_in_a_defaultdict(x):
    log = collections.defaultdict(list)
    for step in x:
        log["sums"].append(step.sum(0))
        log["steps"].append(step)
    return {name: torch.stack(values) for name, values in log.items()}


@program(*ROWS)
def runs_above_zero(x):
    runs, start = [], None
    for at, value in enumerate(x[:, 0]):
        if value > 0 and start is None:
            start = at
        elif value <= 0 and start is not None:
            runs.append([start, at])
            start = None
    return torch.tensor(runs, dtype=torch.long).reshape(-1, 2)


@program(*ROWS)
def suppression_with_python_indices(x):
    order, kept = x[:, 0].argsort(), []
    while len(order):
        kept.append(best := order[0].item())
        distances = (x[best : best + 1, None] - x[order[1:]]).abs().sum(-1).squeeze(0)
        order = order[torch.nonzero(distances > 2).squeeze(1) + 1]
    return torch.tensor(kept)


@program(*ROWS)
def rank_restored_after_a_squeeze(x):
    y = x.squeeze(0)
    return (y.unsqueeze(0) if y.dim() == 1 else y).softmax(1)


@program(*ROWS)
def best_row_so_far(x):
    best, where = -math.inf, None
    for at, row in enumerate(x):
        if (score := row.sum().item()) > best:
            best, where = score, at
    return x[where] * best


@program(*IMAGES)
def beams_reordered_and_written(x):
    beams = others = x
    for step in range(x.size(2)):
        order = beams[:, :, step].argsort(dim=1, stable=True)[:, :, None]
        chosen = torch.take_along_dim(beams, order, dim=1)
        chosen[:, :, step] = step
        others, beams = others + beams, chosen
    return beams, others


# NumPy on what depends on the input


@program(*ROWS)
def routed_by_cumulative_counts(x):
    chosen = x.argmax(1)
    order, ends, result = chosen.argsort(), chosen.bincount().cpu().numpy().cumsum(0), torch.zeros_like(x)
    for expert, end in enumerate(ends):
        start = 0 if expert == 0 else ends[expert - 1]
        if start != end:
            result[order[start:end]] = x[order[start:end]] * (expert + 1)
    return result


@program(*ROWS)
def numpy_promotes_in_its_own_way(x):
    angles = np.arange(len(x))[:, None] / np.power(100, np.arange(3) / 3)
    values = x.numpy()
    counts = (values > 0).sum(axis=1)
    mixed = values.max(1) * 2 + counts
    tensors = np.sin(angles), mixed, values[counts > 1], counts.astype(np.uint8) < 257, np.mean(values, 0)
    return *map(torch.from_numpy, tensors), torch.tensor([counts[0], 1]), int(values.argmax()), counts[0] in (1, 2)


# Packed sequences


def lengths_of(x):
    return (x[..., 0] > 0).sum(1).clamp(min=1)


@program((3, 5, 3), (1, 1, 3), (2, 7, 3))
class PackedInAnyOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths_of(x), batch_first=True, enforce_sorted=False)
        first = x[None, :, 0, :2].expand(4, -1, -1)
        output, last = self.lstm(packed, (first, first * 2))
        return nn.utils.rnn.pad_packed_sequence(output, True, -1.0, total_length=x.size(1)), last


@program((3, 5, 3), (1, 1, 3), (2, 7, 3))
class PackedAndSorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2)

    def forward(self, x):
        lengths = lengths_of(x).sort(descending=True).values.tolist()
        output, last = self.gru(nn.utils.rnn.pack_padded_sequence(x.transpose(0, 1), lengths))
        return output.data, output.batch_sizes, nn.utils.rnn.pad_packed_sequence(output), last


@program(*ROWS)
def gradients_switched_by_data(x):
    with torch.set_grad_enabled(bool(x.sum() > 0)):
        return x * 2


# Sizes that only broadcasting could change


@program(*ROWS)
class AdaptiveSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Linear(3, 3)

    def forward(self, y):
        time, step = 0.0, 0.5
        while time < 1:
            slope = self.field(y).tanh()
            if float(slope.abs().max()) * step < 0.3:
                y, time = y + step * slope, time + step
            else:
                step /= 2
        return y


@program(*ROWS)
def scan_by_doubling(x):
    for level in range(math.ceil(math.log2(len(x)))):
        x = x + F.pad(x[: -(2**level)], (0, 0, 2**level, 0))
    return x


# Lists of lists, and offsets


@program(*IMAGES)
def tiles_in_nested_lists(x):
    grid = [[x[:, i : i + 3, j : j + 2] * 2 for j in range(0, x.size(2), 2)] for i in range(0, x.size(1), 3)]
    bands = [torch.cat([tile + grid[i - 1][j][:, -1:] for j, tile in enumerate(row)], 2) for i, row in enumerate(grid)]
    return torch.cat(bands, 1)


@program(*ROWS)
def offsets_from_counts(x):
    counts, values = (x > 0).sum(1).tolist(), x[x > 0]
    starts, ends = np.cumsum([0, *counts]), list(itertools.accumulate(counts))
    return torch.stack([values[starts[at] : end].sum() for at, end in enumerate(ends)])


@program((3, 5, 3), (1, 1, 3), (2, 7, 3))
def packed_from_a_list(x):
    packed = nn.utils.rnn.pack_sequence([row[: at + 1] for at, row in enumerate(x)], enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(packed)


@program(*ROWS)
def several_symbols_for_each_frame(x):
    symbols, frame, emitted = [0], 0, 0
    while frame < len(x):
        if (symbol := int(x[frame].argmax())) == 0 or emitted >= 2:
            frame, emitted = frame + 1, 0
        else:
            symbols.append(symbol)
            emitted += 1
    return torch.tensor(symbols)
