"""Draft trees, one for each row. The root is the row's last token, which the target has not yet read."""

from dataclasses import dataclass, field

import numpy as np

from eagle.decode.odds import Evidence

TAIL = 8  # the longest suffix that lookup matches


@dataclass(eq=False, slots=True)
class Node:
    token: int
    tail: tuple[int, ...]  # the last tokens of its text, its own included
    parent: "Node | None" = None
    depth: int = 0
    chance: float = 1.0  # that the target follows the tree this far
    guesses: dict[int, Evidence] = field(default_factory=dict)  # every token proposed after it, kept or not
    first: int | None = None  # the network's best guess after it, if the network was asked
    children: dict[int, "Node"] = field(default_factory=dict)  # those that are verified
    index: int = 0  # in the target's pass
    staged: int = -1  # in the drafting network's cache

    def child(self, token: int, rate: float) -> "Node":
        return Node(token, (*self.tail[1 - TAIL :], token), self, self.depth + 1, self.chance * rate)


class Tree:
    def __init__(self, rows: list[list[Node]], size: int) -> None:
        """Takes each row's first `size` nodes, parents before children, and pads the shorter rows."""
        self.roots = [nodes[0] for nodes in rows]
        self.tokens = np.zeros((len(rows), size), dtype=np.int64)
        self.parents, self.depths = np.full_like(self.tokens, -1), np.zeros_like(self.tokens)
        for row, nodes in enumerate(rows):
            for index, node in enumerate(nodes[:size]):
                node.index, self.tokens[row, index], self.depths[row, index] = index, node.token, node.depth
                if node.parent:
                    node.parent.children[node.token] = node
                    self.parents[row, index] = node.parent.index
