"""The remaining rounds of an SGD pass, in a form that any layout can resume.

The documents of a round depend on the layout that started the pass, whose threads are called
sources. Each current thread trains all remaining rounds of its sources, so it reads each block
once. Threads are numbered across all worker ranks.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PassRemainder:
    """The remaining rounds, which the methods divide evenly into `round_count` new rounds.

    Snapshots store these fields under their names.
    """

    ranks: int  # the sources' rank count, which determines the maximum segment length
    blocks: int  # per source
    block_rounds: int  # rounds per block
    next_rounds: list[int]  # each source's first untrained round

    def get_rounds(
        self, thread_index: int, thread_count: int, rounds: range, round_count: int
    ) -> list[tuple[int, int]]:
        """Return the (source, round) pairs that a thread trains in `rounds` of `round_count`."""
        sources = range(thread_index, len(self.next_rounds), thread_count)
        end = self.blocks * self.block_rounds
        ranges = [(source, range(self.next_rounds[source], end)) for source in sources]
        total = sum(len(remaining) for _, remaining in ranges)
        start, stop = total * rounds.start // round_count, total * rounds.stop // round_count
        pairs = []
        for source, remaining in ranges:
            pairs += [(source, index) for index in remaining[max(start, 0) : max(stop, 0)]]
            start, stop = start - len(remaining), stop - len(remaining)
        return pairs

    def count_max_rounds(self, thread_count: int, round_count: int) -> int:
        """Return the most pairs that `get_rounds` gives any thread for one of `round_count`."""
        end = self.blocks * self.block_rounds
        remaining = [end - next_round for next_round in self.next_rounds]
        total = max(sum(remaining[index::thread_count]) for index in range(thread_count))
        return -(-total // round_count)

    def advance(self, thread_count: int, trained_count: int, round_count: int) -> "PassRemainder":
        """Return what remains after the first `trained_count` of `round_count` rounds."""
        next_rounds = list(self.next_rounds)
        for thread_index in range(thread_count):
            trained = self.get_rounds(thread_index, thread_count, range(trained_count), round_count)
            for source, _ in trained:
                next_rounds[source] += 1
        return replace(self, next_rounds=next_rounds)
