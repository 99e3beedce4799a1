"""Regular expressions for lines, as one state machine over a tokenizer's tokens."""

from collections import defaultdict

import torch

from kilnline.core.errors import KilnlineError

FREE = 0  # the state of a line that has no grammar


class Grammars:
    """`allowed[state]` masks the tokens that may come next, and `following` is the state after."""

    def __init__(self, texts: list[str], device: torch.device) -> None:
        self._texts = texts
        self._starts: dict[str | None, int] = {None: FREE}
        self._steps: list[dict[int, int]] = [{}]
        self.allowed = torch.tensor([[bool(text) for text in texts]], device=device)

    def start(self, pattern: str | None) -> int:
        """Return the first state of a line that matches `pattern` and then ends."""
        if pattern not in self._starts:
            self._starts[pattern] = self._add(str(pattern))
        return self._starts[pattern]

    def following(self, state: int, token: int) -> int:
        return self._steps[state].get(token, FREE)

    def _add(self, pattern: str) -> int:
        """Append the pattern's states to the machine, and return the number of its first."""
        first, steps = compile_grammar(pattern, self._texts)
        numbers = {state: len(self._steps) + at for at, state in enumerate(steps)}
        allowed = torch.zeros(len(steps), len(self._texts), dtype=torch.bool)
        for row, targets in enumerate(steps.values()):
            allowed[row, list(targets)] = True
            self._steps.append({token: numbers.get(to, FREE) for token, to in targets.items()})
        self.allowed = torch.cat([self.allowed, allowed.to(self.allowed.device)])
        return numbers[first]


def compile_grammar(pattern: str, texts: list[str]) -> tuple[int, dict[int, dict[int, int]]]:
    """Return the first state, and for each state the tokens that it allows and where they lead."""
    import outlines_core

    tokens = defaultdict(list)
    for token, text in enumerate(texts):
        if text and "\ufffd" not in text:  # that stands for a part of a character
            tokens[text].append(token)
    end = len(texts)  # outlines wants an end token, where our lines end in a newline
    line = pattern.removeprefix("^").removesuffix("$").removesuffix(r"\n").removesuffix("\n")
    try:
        index = outlines_core.Index(f"(?:{line})\n", outlines_core.Vocabulary(end, tokens))
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise KilnlineError(
            f"physics.tokenizer.codec: lines cannot be kept to {pattern!r:.200} ({reason:.200}). "
            "Write it without anchors, look-arounds or back-references, and use a tokenizer that "
            "has a token for a newline and for each of its characters."
        ) from None
    transitions = index.get_transitions()
    unfinished = {state: targets for state, targets in transitions.items() if end not in targets}
    return index.get_initial_state(), unfinished
