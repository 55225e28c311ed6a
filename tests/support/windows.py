"""Convolution and pooling as loops over every step and tap, in NumPy. Arrays are (examples, channels, *sizes)."""

import numpy as np


def _settings(rank, stride, padding, dilation):
    sides = np.array([np.broadcast_to(each, 2) for each in (padding if np.iterable(padding) else [padding] * rank)])
    return np.broadcast_to(stride, rank), sides, np.broadcast_to(dilation, rank)


def _visits(sizes, taps, stride, padding, dilation):
    """The numbers of steps, and every (step, tap, place) whose place is inside the array."""
    stride, sides, dilation = _settings(len(sizes), stride, padding, dilation)
    steps = tuple((sizes + sides.sum(1) - (np.array(taps) - 1) * dilation - 1) // stride + 1)
    pairs = [(i, t, i * stride + t * dilation - sides[:, 0]) for i in np.ndindex(steps) for t in np.ndindex(taps)]
    return steps, [(i, t, tuple(at)) for i, t, at in pairs if (at >= 0).all() and (at < sizes).all()]


def _dense(w, groups):
    """Grouped weights as those of one group, with zeros between the groups."""
    rows, columns = len(w) // groups, w.shape[1]
    dense = np.zeros((len(w), columns * groups, *w.shape[2:]))
    for g in range(groups):
        dense[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = w[g * rows : (g + 1) * rows]
    return dense


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1):
    steps, visits = _visits(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y, w = np.zeros((len(x), len(w), *steps)), _dense(w, groups)
    for step, tap, place in visits:
        y[:, :, *step] += x[:, :, *place] @ w[:, :, *tap].T
    return y


def deconvolved(y, w, stride=1, padding=0, dilation=1, groups=1, output_padding=0):
    stride, sides, dilation = _settings(y.ndim - 2, stride, padding, dilation)
    steps, taps, w = np.array(y.shape[2:]), np.array(w.shape[2:]), _dense(w, groups)
    full = np.zeros((len(y), w.shape[1], *((steps - 1) * stride + (taps - 1) * dilation + 1 + output_padding)))
    for step in np.ndindex(*steps):
        for tap in np.ndindex(*taps):
            full[:, :, *(step * stride + tap * dilation)] += y[:, :, *step] @ w[:, :, *tap]
    return full[:, :, *(slice(before, size - after) for (before, after), size in zip(sides, full.shape[2:]))]


def pooled(x, window, stride=1, padding=0, dilation=1):
    """Each window's maximum, and its flat index."""
    steps, visits = _visits(x.shape[2:], tuple(np.broadcast_to(window, x.ndim - 2)), stride, padding, dilation)
    values, indices = np.full((*x.shape[:2], *steps), -np.inf), np.full((*x.shape[:2], *steps), -1)
    for step, _, place in visits:
        wins = x[:, :, *place] > values[:, :, *step]
        values[:, :, *step][wins] = x[:, :, *place][wins]
        indices[:, :, *step][wins] = np.ravel_multi_index(place, x.shape[2:])
    return values, indices
