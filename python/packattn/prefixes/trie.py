"""Merges the common prefixes of sequences, in time linear in their tokens and with no recursion."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Node:
    """Positions `begin` to `end` of every sequence that passes through it, of which `tokens` is one."""

    __slots__ = ("begin", "children", "end", "shift", "size", "tokens")

    def __init__(self, tokens: array, begin: int, end: int) -> None:
        self.tokens, self.begin, self.end = tokens, begin, end
        self.children: dict[int, Node] = {}
        self.shift = 0
        """A token's index in the row, less its position."""
        self.size = 0
        """How many tokens lie beneath it."""


class Forest(NamedTuple):
    """Segments in depth-first order, with siblings in the order in which they first appear."""

    tokens: array
    offsets: array
    parents: array
    shifts: array
    """For each segment that each sequence passes through, in turn: a token's index in the row, less its position."""
    counts: array
    """Beside each shift, how many of the segment's tokens the sequence has."""


def merge(sequences: Sequence[array], is_worth: Callable[[int, int, int], bool] | None = None) -> Forest:
    """A tree stays whole if `is_worth(trunk's tokens, branches, all tokens)`. Otherwise each branch gets the trunk."""
    root = Node(array("q"), 0, 0)
    for sequence in sequences:
        _insert(root, sequence)
    forest = Forest(array("q"), array("q", [0]), array("q"), array("q"), array("q"))
    if is_worth is not None:
        _measure(root)
    pending = [(node, -1) for node in reversed(root.children.values())]
    while pending:
        node, parent = pending.pop()
        if (
            is_worth
            and parent < 0
            and node.children
            and not is_worth(node.end, len(node.children), node.end + node.size)
        ):
            for child in node.children.values():
                child.begin = 0
            pending += [(child, -1) for child in reversed(node.children.values())]
            node.begin = node.end
            continue
        pending += [(child, len(forest.parents)) for child in reversed(node.children.values())]
        node.shift = len(forest.tokens) - node.begin
        forest.tokens.extend(node.tokens[node.begin : node.end])
        forest.offsets.append(len(forest.tokens))
        forest.parents.append(parent)
    for sequence in sequences:
        node, length = root, len(sequence)
        while node.end < length:
            node = node.children[sequence[node.end]]
            # A trunk that was given to its branches is empty. A sequence that ends within it follows the first.
            while node.begin == node.end >= length:
                node = next(iter(node.children.values()))
            forest.shifts.append(node.shift)
            forest.counts.append(min(node.end, length) - node.begin)
    return forest


def _measure(root: Node) -> None:
    nodes = [root]
    for node in nodes:
        nodes += node.children.values()
    for node in reversed(nodes):
        node.size = sum(child.size + child.end - child.begin for child in node.children.values())


def _insert(node: Node, sequence: array) -> None:
    length = len(sequence)
    while (begin := node.end) < length:
        child = node.children.get(sequence[begin])
        if child is None:
            node.children[sequence[begin]] = Node(sequence, begin, length)
            return
        end = min(child.end, length)
        if sequence[begin:end] != child.tokens[begin:end]:
            fork = _first_difference(sequence, child.tokens, begin, end)
            rest = Node(child.tokens, fork, child.end)
            rest.children = child.children
            child.end, child.children = fork, {child.tokens[fork]: rest}
        node = child


def _first_difference(one: array, other: array, begin: int, end: int) -> int:
    """Halving compares each token about once, and in C."""
    while end - begin > 1:
        middle = (begin + end) // 2
        if one[begin:middle] == other[begin:middle]:
            begin = middle
        else:
            end = middle
    return begin
