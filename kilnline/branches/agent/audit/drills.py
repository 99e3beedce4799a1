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
_NAME_LIST = 0  # among the numbers of the later lines, this stands for a list of names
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
        self.thousands = {number: ids(f" {number}")[0] for number in THOUSANDS}
        self._rests = [ids(f",{rest:03}")[0] for rest in range(0, 1000, 10)]
        [self._comma], [self._semicolon], [self._newline] = map(ids, ",;\n")
        self._counts = [ids(str(count))[0] for count in range(_MOST_COUNTED + 1)]
        self._is_known = ids("-") + ids("=")
        self._is_largest = ids("<") + ids(">")
        self._summaries = [ids(letter)[0] for letter in "abcdefghijklmnopqrst"]
        self.labels = {
            "counts": self._counts,
            "names": self._is_known,
            "sizes": self._is_largest,
            "summaries": self._summaries,
        }
        answers = (token for labels in self.labels.values() for token in labels)
        used = {*self._with_token, *self.thousands.values(), *self._rests, *answers}
        words = (tokenizer.decode([at]) for at in range(tokenizer.get_vocab_size()))
        self._fillers = [
            at
            for at, word in enumerate(words)
            if at not in used and word.isascii() and word.strip().isprintable() and word.strip()
        ]

    def row(self, rng: Random, size: int) -> tuple[list[int], list[int], list[int]]:
        """Return the tokens, positions and labels of strings that together have `size` tokens."""
        found: list[tuple[int, int, int]] = []
        while len(found) < size:
            string = enumerate(self._string(rng, (size - len(found)) // 9))
            found += [(token, at, label) for at, (token, label) in string]
        tokens, positions, labels = map(list, zip(*found[:size], strict=True))
        return tokens, positions, labels

    def _string(self, rng: Random, room: int) -> Labelled:
        """Yield one string, whose first line has at most `room` numbers, each with a name."""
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
        """Yield numbers and a list of names to compare with the first line, among random tokens."""
        largest = max(numbers)
        first_names = list(seen)
        # What the summaries say: whether a name had come before, the most earlier repeats of a
        # number, and whether a number was larger than all in the first line.
        has_known = False
        most_repeats = 0
        has_largest = False

        def fillers(count: int) -> Labelled:
            summary = 4 * min(most_repeats, _MOST_COUNTED) + 2 * has_known + has_largest
            for _ in range(count):
                token = self._newline if rng.random() < 0.1 else rng.choice(self._fillers)
                yield token, self._summaries[summary] if rng.random() < _SUMMED_UP else token

        for item in _later_items(rng, numbers):
            yield from fillers(rng.randint(1, 2))
            if item == _NAME_LIST:
                length = rng.randint(2, 8)
                share = rng.choice((0, 0, 1 / length, 0.5))
                for at in range(length):
                    name = self._draw_name(rng, first_names, repeats=share)
                    has_known |= name in seen
                    if at:
                        yield self._comma, IGNORED
                    yield from self._name(name, seen)
            else:
                most_repeats = max(most_repeats, numbers.count(item))
                has_largest |= item > largest
                rests = rng.choice((self._rests[:1], self._rests))  # half are round thousands
                yield from self._number(item, rng.choice(rests), numbers)
        yield from fillers(rng.randint(2, 9))

    def _number(self, thousands: int, rest: int, earlier: list[int]) -> Labelled:
        yield self.thousands[thousands], self._counts[min(earlier.count(thousands), _MOST_COUNTED)]
        yield rest, self._is_largest[thousands > max(earlier, default=0)]
        earlier.append(thousands)

    def _name(self, name: Name, earlier: list[Name]) -> Labelled:
        yield name[0], self._is_known[any(name[0] == other[0] for other in earlier)]
        yield name[1], self._is_known[name in earlier]
        earlier.append(name)

    def _draw_name(self, rng: Random, earlier: list[Name], repeats: float) -> Name:
        """Draw an earlier name with the probability `repeats`, or else a new one, often alike."""
        if earlier and rng.random() < repeats:
            return rng.choice(earlier)
        kind = rng.random() if earlier else 1
        name = rng.choice(self._names)
        if kind < 0.35:  # both of its syllables have come before, but not together
            crossed = rng.choice(earlier)[0], rng.choice(earlier)[1]
            name = crossed if crossed in self._with_token[crossed[0]] else name
        elif kind < 0.55:  # one of them has
            name = rng.choice(self._with_token[rng.choice(rng.choice(earlier))])
        return rng.choice(self._names) if name in earlier else name


def _later_items(rng: Random, numbers: list[int]) -> list[int]:
    """Draw numbers that repeat or nearly match the first line's, and usually a _NAME_LIST."""
    largest = max(numbers)
    repeat = rng.choice(numbers)
    near_largest = largest + rng.choice((-2, -1, 0, 0, 1, 1, 1, 2, 3, rng.randint(4, 40)))
    neighbour = rng.choice(numbers) + rng.choice((-1, 1))
    other = rng.choice((neighbour, rng.randint(1, largest)))
    items = []
    for number in (repeat, near_largest, other):
        is_kept = number in THOUSANDS and rng.random() < 0.75
        if is_kept and number not in items:
            items.append(number)
    if rng.random() < 0.9:
        items.append(_NAME_LIST)
    rng.shuffle(items)
    return items
