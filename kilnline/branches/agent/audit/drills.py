"""Exercises in comparing, on random strings of names and numbers, for the small policy.

They hold no regulation, account or action, so they cannot teach a decision. An answer is a label
on the token that it is about, and never part of the text, so that what the model learns to notice
it also notices in a prompt.
"""

from collections import defaultdict
from collections.abc import Iterator
from random import Random

from tokenizers import Tokenizer

from kilnline.branches.agent.audit.varied import THOUSANDS, names
from kilnline.tokens.bpe import special_ids
from kilnline.tokens.packed import IGNORED

Name = tuple[int, ...]  # its two tokens
Labelled = Iterator[tuple[int, int]]  # tokens with their labels
_MOST_COUNTED = 4
# The share of random tokens that get a summary. The rest are copied, or the model would stop
# telling such tokens apart, and with them the lines that describe an account.
_SUMMED_UP = 0.45


class Drills:
    """A string is a line of numbers and names, and then more of them among random tokens.

    A name's labels say whether its first syllable, and all of it, have come before. A number's say
    how many earlier ones had as many thousands, and whether it has more than all of them. A random
    token's label is that token, or a summary of the labels that came after the first line.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        def ids(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False).ids

        self._bos = special_ids(tokenizer)[1]
        self._names = [tuple(ids(f" {name}")) for name in names(is_held_out=False)]
        self._with_token: dict[int, list[Name]] = defaultdict(list)
        for name in self._names:
            for token in name:
                self._with_token[token].append(name)
        self.thousands = {one: ids(f" {one}")[0] for one in THOUSANDS}
        self._rests = [ids(f",{one:03}")[0] for one in range(0, 1000, 10)]
        [self._comma], [self._semicolon], [self._newline] = map(ids, ",;\n")
        self._counts = [ids(str(count))[0] for count in range(_MOST_COUNTED + 1)]
        self._is_known, self._is_largest = ids("-") + ids("="), ids("<") + ids(">")
        self._summaries = [ids(letter)[0] for letter in "abcdefghijklmnopqrst"]
        self.labels = {
            "counts": self._counts,
            "names": self._is_known,
            "sizes": self._is_largest,
            "summaries": self._summaries,
        }
        answers = (token for own in self.labels.values() for token in own)
        used = {*self._with_token, *self.thousands.values(), *self._rests, *answers}
        words = (tokenizer.decode([at]) for at in range(tokenizer.get_vocab_size()))
        self._fillers = [
            at
            for at, word in enumerate(words)
            if at not in used and word.isascii() and word.strip().isprintable() and word.strip()
        ]

    def row(self, rng: Random, size: int) -> tuple[list[int], list[int], list[int]]:
        """The tokens, positions and labels of strings that together have `size` tokens."""
        found: list[tuple[int, int, int]] = []
        while len(found) < size:
            string = enumerate(self._string(rng, (size - len(found)) // 9))
            found += [(token, at, label) for at, (token, label) in string]
        tokens, positions, labels = map(list, zip(*found[:size], strict=True))
        return tokens, positions, labels

    def _string(self, rng: Random, room: int) -> Labelled:
        seen: list[Name] = []
        numbers: list[int] = []
        yield self._bos, IGNORED
        yield from ((rng.choice(self._fillers), IGNORED) for _ in range(rng.randint(0, 2)))
        top = rng.choice(THOUSANDS[3:])
        for left in reversed(range(rng.randint(1, min(max(room, 1), 11)))):
            is_repeat = numbers and rng.random() < 0.4
            number = rng.choice(numbers) if is_repeat else rng.randint(1, top)
            yield from self._number(number, rng.choice(self._rests), numbers)
            yield from self._name(self._draw_name(rng, seen, repeats=0.25), seen)
            if rng.random() < 0.1:
                yield rng.choice(self._fillers), IGNORED
            yield self._semicolon if left else self._newline, IGNORED
        yield from self._later_lines(rng, seen, numbers)

    def _later_lines(self, rng: Random, seen: list[Name], numbers: list[int]) -> Labelled:
        largest, first_names = max(numbers), list(seen)
        drawn = [
            rng.choice(numbers),
            largest + rng.choice((-2, -1, 0, 0, 1, 1, 1, 2, 3, rng.randint(4, 40))),
            rng.choice((rng.choice(numbers) + rng.choice((-1, 1)), rng.randint(1, largest))),
        ]
        items = [*dict.fromkeys(one for one in drawn if one in THOUSANDS and rng.random() < 0.75)]
        items += [0] * (rng.random() < 0.9)  # which stands for a list of names
        rng.shuffle(items)
        has_known, most, has_largest = False, 0, False

        def fillers(count: int) -> Labelled:
            label = self._summaries[4 * min(most, _MOST_COUNTED) + 2 * has_known + has_largest]
            for _ in range(count):
                token = self._newline if rng.random() < 0.1 else rng.choice(self._fillers)
                yield token, label if rng.random() < _SUMMED_UP else token

        for number in items:
            yield from fillers(rng.randint(1, 2))
            if number:
                most, has_largest = (
                    max(most, numbers.count(number)),
                    has_largest or number > largest,
                )
                yield from self._number(
                    number, rng.choice(self._rests[: rng.choice((1, None))]), numbers
                )
                continue
            length = rng.randint(2, 8)
            share = rng.choice((0, 0, 1 / length, 0.5))
            for at in range(length):
                name = self._draw_name(rng, first_names, repeats=share)
                has_known |= name in seen
                yield from [(self._comma, IGNORED)] * bool(at)
                yield from self._name(name, seen)
        yield from fillers(rng.randint(2, 9))

    def _number(self, thousands: int, rest: int, earlier: list[int]) -> Labelled:
        yield self.thousands[thousands], self._counts[min(earlier.count(thousands), _MOST_COUNTED)]
        yield rest, self._is_largest[thousands > max(earlier, default=0)]
        earlier.append(thousands)

    def _name(self, name: Name, earlier: list[Name]) -> Labelled:
        yield name[0], self._is_known[any(name[0] == one[0] for one in earlier)]
        yield name[1], self._is_known[name in earlier]
        earlier.append(name)

    def _draw_name(self, rng: Random, earlier: list[Name], repeats: float) -> Name:
        if earlier and rng.random() < repeats:
            return rng.choice(earlier)
        kind = rng.random() if earlier else 1
        name = rng.choice(self._names)
        if kind < 0.35:  # both of its syllables have come before, but not together
            crossed = rng.choice(earlier)[0], rng.choice(earlier)[1]
            name = crossed if crossed in self._with_token[crossed[0]] else name
        elif kind < 0.55:
            name = rng.choice(self._with_token[rng.choice(rng.choice(earlier))])
        return rng.choice(self._names) if name in earlier else name
