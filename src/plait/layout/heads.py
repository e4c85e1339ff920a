"""How attention heads are divided: by query heads, each rank also holding the KV heads that its own attend with."""

from typing import NamedTuple

from plait.layout.degrees import split


class Heads(NamedTuple):
    query: range
    kv: range
    group: int  # Query heads per KV head, in the whole model.

    @classmethod
    def of(cls, query_heads: int, kv_heads: int, parts: int) -> list["Heads"]:
        group = query_heads // kv_heads
        cuts = split(query_heads, parts)
        return [cls(query, range(query[0] // group, query[-1] // group + 1), group) for query in cuts]

    @property
    def fused(self) -> int:
        """Query, key and value heads together."""
        return len(self.query) + 2 * len(self.kv)

    @property
    def kv_of_query(self) -> list[int]:
        """For each query head, the place of its KV head among those held."""
        return [head // self.group - self.kv.start for head in self.query]

    @property
    def regular(self) -> bool:
        """Whether each KV head held serves equally many of the query heads, as attention kernels assume."""
        count = len(self.query)
        return count % len(self.kv) == 0 and self.kv_of_query == [n * len(self.kv) // count for n in range(count)]

    def places_in(self, wider: "Heads") -> list[int]:
        """Where these query, key and value heads lie among the fused heads of `wider`."""
        keys = [len(wider.query) + head - wider.kv.start for head in self.kv]
        return [head - wider.query.start for head in self.query] + keys + [key + len(wider.kv) for key in keys]
