"""How a family's files hold its tensors, where that is not one by one under the decoder's names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from plait.checkpoint.format.regions import Form, Region, Strided
from plait.checkpoint.format.source_map import Shapes

_EXPERT = "*"


@dataclass(frozen=True, init=False)
class Stored:
    """The stored tensor `name` holds the decoder's `tensors`, joined along their first dimension.

    Names are within a layer, and a module's name covers its weight and its bias. "*" is an expert's number: if `name`
    has none, the experts are stacked in a new first dimension. With no `tensors`, the model ignores `name`.

    With `groups`, each tensor is cut into so many blocks of rows, and the blocks take turns. `interleaved` does that
    row by row. `transposed` is applied last, to each expert's matrix.
    """

    name: str
    tensors: tuple[str, ...]
    groups: int
    interleaved: bool
    transposed: bool

    def __init__(
        self, name: str, *tensors: str, groups: int = 1, interleaved: bool = False, transposed: bool = False
    ) -> None:
        vars(self).update(name=name, tensors=tensors, groups=groups, interleaved=interleaved, transposed=transposed)

    def forms(self, shapes: Shapes) -> Iterator[Form]:
        """In a layer whose tensors have these `shapes`. There are none if it lacks the rule's tensors."""
        for suffix in ("", ".weight", ".bias") if self.tensors else ():
            key, names = self.name + suffix, [name + suffix for name in self.tensors]
            numbered = ([name.replace(_EXPERT, str(number)) for name in names] for number in count())
            experts = list(takewhile(lambda it: it[0] in shapes, numbered if _EXPERT in names[0] else [names]))
            if not experts or any(name not in shapes for name in experts[0]):
                continue
            if _EXPERT in names[0] and _EXPERT not in key:
                joined = [self._join(key, its, shapes, number) for number, its in enumerate(experts)]
                yield Form(key, (len(joined), *joined[0].shape), tuple(it for form in joined for it in form.regions))
            else:
                yield from (self._join(key.replace(_EXPERT, str(n)), its, shapes) for n, its in enumerate(experts))

    def _join(self, key: str, names: list[str], shapes: Shapes, place_in_stack: int = 0) -> Form:
        first, *rest = shapes[names[0]]
        rows, width = sum(shapes[name][0] for name in names), math.prod(rest)
        groups = first if self.interleaved else self.groups
        row_stride, column_stride = (1, rows) if self.transposed else (width, 1)
        offset, regions = place_in_stack * rows * width, []
        for name in names:
            block = shapes[name][0] // groups
            if groups == 1 and not self.transposed:
                regions.append(Region(name, (block * width,), Strided(offset, (1,)), Strided(0, (1,))))
            else:
                stored = Strided(offset, (rows // groups * row_stride, row_stride, column_stride))
                regions.append(Region(name, (groups, block, width), stored, Strided(0, (block * width, width, 1))))
            offset += block * row_stride
        return Form(key, (width, rows) if self.transposed else (rows, *rest), tuple(regions))


def stacked_experts(name: str) -> list[Stored]:
    """As transformers' classes hold experts in memory, and some families store them."""
    return [
        Stored(f"{name}.gate_up_proj", f"{name}.*.gate_proj.weight", f"{name}.*.up_proj.weight"),
        Stored(f"{name}.down_proj", f"{name}.*.down_proj.weight"),
    ]
