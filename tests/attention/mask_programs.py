"""Mask functions for tests: the common patterns, and seeded random ones."""

import operator

import torch


def documents(length, longest, device):
    """The number of each token's document."""
    lengths = torch.randint(1, longest + 1, (4 * length // longest + 16,))
    return torch.repeat_interleave(lengths)[:length].int().to(device)


def in_documents(doc, reach=2**30):
    return lambda b, h, i, j: (doc[i] == doc[j]) & (j <= i) & (i - j < reach)


def patterns(length, device):
    """By name. They take a batch of 2."""
    doc = documents(length, 300, device)
    prefix = torch.tensor([length // 7, length // 2], device=device)
    half = length // 2

    def block_diffusion(b, h, i, j):
        bi, bj = i % half // 32, j % half // 32
        noisy = (i < half) & (j < half) & (bi == bj)
        return noisy | ((j >= half) & ((bj < bi) | ((i >= half) & (bj == bi))))

    def neighbourhood(b, h, i, j):
        y, x = (i // 40).clamp(2, length // 40 - 3), (i % 40).clamp(2, 37)
        return ((y - j // 40).abs() <= 2) & ((x - j % 40).abs() <= 2)

    return {
        "documents": in_documents(doc),
        "documents_window": in_documents(doc, 100),
        "prefix_lm": lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        "block_diffusion": block_diffusion,
        "neighbourhood": neighbourhood,
        "global_local": lambda b, h, i, j: ((i - j).abs() <= 130) | (i < 20) | (j < 20),
    }


def random_lists(matrices, lengths, size, density, generator=None):
    """Counts, and indices in no order whose unused places are out of range."""
    rows, columns = (-(-length // side) for length, side in zip(lengths, size, strict=True))
    draws = torch.rand(2, *matrices, rows, columns, generator=generator)
    counts = (draws[0] < density).sum(-1)
    indices = draws[1].argsort().where(torch.arange(columns) < counts[..., None], -7)
    return counts.int(), indices.int()


class RandomProgram:
    """`structure` draws the operations, and `values` the numbers, which compile nothing.

    Both are a `random.Random`. No index is out of range, and no integer is divided by 0.
    """

    def __init__(self, structure, values, length, device):
        self.pick, self.values, self.length = structure.choice, values, length
        generator = torch.Generator().manual_seed(values.randrange(2**31))
        steps = torch.rand(3, length, generator=generator) < values.choice([0.003, 0.02, 0.5])
        rising = steps.cumsum(-1)
        self.tables = [x.to(device) for x in (rising[0].int(), rising[1] - 2, rising[2] * 0.5)]
        self.flags = (rising[0] % 2 == 0).to(device)

    def number(self, *others):
        value = self.values.choice([self.values.randint(-self.length, self.length), 1, 64, *others])
        return value or 3

    def binary(self, operations, first, second):
        operation = self.pick(operations)
        return lambda x: operation(first(x), second(x))

    def with_number(self, operations, first, number):
        return self.binary(operations, first, lambda x: number)

    def integer(self, depth):
        if depth == 0:
            which = self.pick([2, 2, 2, 3, 3, 3, 0, 1])
            return lambda x: x[which]
        kind, inner = self.pick(range(9)), self.integer(depth - 1)
        if kind < 3:
            others = [operator.add, operator.mul, torch.minimum, torch.maximum]
            bitwise = [operator.and_, operator.or_, operator.xor]
            operations = [operator.sub] * 6 + others + bitwise
            return self.binary(operations, inner, self.integer(self.pick(range(depth))))
        if kind == 3:
            operations = [operator.add, operator.mul, operator.and_]
            return self.with_number(operations, inner, self.number(2**30, -1))
        if kind == 4:
            divisions = [operator.floordiv, operator.mod, torch.fmod]
            return self.with_number(divisions, inner, self.number(200, -100))
        if kind == 5:
            shift = self.values.randint(0, 8)
            return self.pick([lambda x: inner(x).abs(), lambda x: inner(x) >> shift])
        if kind == 6:
            condition, other = self.truth(depth - 1), self.integer(0)
            return lambda x: torch.where(condition(x), inner(x), other(x))
        if kind == 7:
            return self.load(self.pick(self.tables[:2]), inner)
        real = self.real(depth - 1)
        return lambda x: real(x).clamp(-1e6, 1e6).int()

    def load(self, table, index):
        return lambda x: table[index(x).clamp(-self.length, self.length - 1)]

    def real(self, depth):
        """Only operations that all back ends round alike, fused or not."""
        inner, kind = self.integer(depth), self.pick(range(4))
        if kind == 0:
            other = self.load(self.tables[2], self.integer(0))
            return self.binary([operator.sub], self.load(self.tables[2], inner), other)
        if kind == 1:
            return lambda x: inner(x).float().abs().sqrt()
        scale = self.values.choice([0.25, -0.5, 2.0])
        rounding = self.pick([torch.floor, torch.round, torch.neg])
        return lambda x: rounding(inner(x) * scale if kind == 2 else inner(x) / scale)

    def truth(self, depth):
        kind = self.pick(range(8 if depth > 1 else 5))
        if kind >= 5:
            logic = [operator.and_, operator.or_, operator.xor, lambda a, b: a & ~b]
            return self.binary(logic, self.truth(depth - 1), self.truth(depth - 1))
        if kind == 4 and depth > 0:
            return self.load(self.flags, self.integer(depth - 1))
        comparisons = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
        left = self.real(depth) if kind == 0 else self.integer(depth)
        if kind < 2:
            return self.with_number(comparisons, left, self.number(-1, 5))
        return self.binary(comparisons, left, self.integer(self.pick(range(depth + 1))))

    def mask_mod(self, depth):
        truth = self.truth(depth)
        # Positions are int32 in the kernels, and the reference's have to wrap around alike.
        return lambda *positions: truth([x.int() for x in positions])
