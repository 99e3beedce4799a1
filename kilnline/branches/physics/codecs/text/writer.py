"""Any causal language model writes lines of many scenes at once, keeping to their grammars."""

import itertools
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.decoding import decoder_factory
from kilnline.branches.physics.codecs.text.codec import Passage
from kilnline.branches.physics.codecs.text.encoding import (
    encode,
    header_tokens,
    number_tokens,
    split_lines,
    token_texts,
)
from kilnline.branches.physics.codecs.text.grammar import FREE, Grammars
from kilnline.engine.memory import in_batches
from kilnline.tokens.bpe import special_ids

_WRITTEN_SHARE = 4  # a full window slides on by one part in so many
_USUAL_ANSWER = 8  # tokens; a window leaves this room for each line, and slides if it needs more
_LONGEST_ANSWER = 256  # tokens; an untrained model may never end a line
_TOKENS_ON_A_CPU = 16_384  # in one batch
_TOKENS_ON_A_GPU = 262_144
_FEWEST_ROWS = 16
_MOST_REMEMBERED = 300_000  # passages


class _Draft:
    """One passage, part way through being written."""

    def __init__(
        self, header: list[int], text: list[list[int]], lines: list[tuple[list[int], int]]
    ) -> None:
        """`text` holds the tokens of each earlier line, and `lines` each prompt and first state."""
        self.header = header
        self.tokens = list(itertools.chain(*text))
        self.line_starts = list(itertools.accumulate(map(len, text), initial=0))
        self.lines = deque(lines)
        self.answers: list[str] = []
        self.prompt: deque[int] = deque()  # the line's tokens that the codec has yet to put in
        self.answer: list[int] = []
        self.state = FREE
        self.is_done = False
        self.begin_line()

    def begin_line(self) -> None:
        self.is_done = not self.lines
        if self.lines:
            prompt, self.state = self.lines.popleft()
            self.prompt = deque(prompt)
            self.answer = []
            self.line_starts.append(len(self.tokens))

    def window(self, size: int) -> list[int]:
        """Take in the line's prompt, and return at most `size` tokens for the model to read.

        They are the header and the last whole lines that fit, or else the current line's end.
        """
        self.tokens += self.prompt
        self.prompt.clear()
        first = max(0, len(self.tokens) - (size - len(self.header)))
        if first <= self.line_starts[-1]:
            first = self.line_starts[bisect_left(self.line_starts, first)]
        return self.header + self.tokens[first:]


class Writer:
    """A model as the `Write` function that a text codec's `predict` calls.

    `limit` is the most tokens that the model sees. `medians` is for text of whole numbers.
    """

    def __init__(self, model: Any, tokenizer: Tokenizer, limit: int, medians: bool) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._device = model.device
        self._pad = special_ids(tokenizer)[0]
        self._texts = token_texts(tokenizer)
        self._newline = encode(tokenizer, ["\n"])[0]
        self._grammars = Grammars(self._texts, model.device)
        numbers = list(number_tokens(self._texts)) if medians else []
        self._numbers = torch.tensor(numbers, dtype=torch.long, device=model.device)
        self._start = decoder_factory(model)
        self._written: dict[Passage, list[str]] = {}

    def __call__(self, passages: Sequence[Passage]) -> list[list[str]]:
        """A passage that recurs, as that of a body at rest does, is written only once."""
        if len(self._written) > _MOST_REMEMBERED:
            self._written.clear()
        new = [passage for passage in dict.fromkeys(passages) if passage not in self._written]
        self._written.update(zip(new, self._write_all(new), strict=True))
        return [self._written[passage] for passage in passages]

    def _write_all(self, passages: Sequence[Passage]) -> list[list[str]]:
        drafts = self._drafts(passages)
        most_lines = max((len(passage.lines) for passage in passages), default=1)
        room = max(1, min(self._limit // _WRITTEN_SHARE, _USUAL_ANSWER * most_lines))
        tokens = _TOKENS_ON_A_CPU if self._device.type == "cpu" else _TOKENS_ON_A_GPU
        rows = max(_FEWEST_ROWS, tokens // self._limit)
        while going := [draft for draft in drafts if not draft.is_done]:
            # Like lengths share a batch, so that little of it is padding.
            windows = [(draft, draft.window(self._limit - room)) for draft in going]
            windows.sort(key=lambda pair: len(pair[1]))
            started = in_batches(partial(self._begin, room), windows, rows)
            for batch, decoder in started:
                self._write(batch, decoder, room)
        return [draft.answers for draft in drafts]

    def _drafts(self, passages: Sequence[Passage]) -> list[_Draft]:
        header_of = cache(partial(header_tokens, self._tokenizer, block_size=self._limit))
        prompts = list({line.prompt for passage in passages for line in passage.lines})
        tokens_of = dict(zip(prompts, encode(self._tokenizer, prompts), strict=True))
        drafts = []
        for header, text, lines in passages:
            earlier = encode(self._tokenizer, split_lines(text)[-self._limit :]) if text else []
            begun = [(tokens_of[line.prompt], self._grammars.start(line.grammar)) for line in lines]
            drafts.append(_Draft(header_of(header)[0], earlier, begun))
        return drafts

    @torch.inference_mode()
    def _begin(
        self, room: int, windows: Sequence[tuple[_Draft, list[int]]]
    ) -> tuple[list[_Draft], Any]:
        """Read the windows. This takes the most memory, and changes no draft if that runs out."""
        lengths = [len(window) for _, window in windows]
        longest = max(lengths)
        padded = [[self._pad] * (longest - len(window)) + window for _, window in windows]
        tokens = torch.tensor(padded, device=self._device)
        mask = torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]
        return [draft for draft, _ in windows], self._start(tokens, mask.to(self._device), room)

    @torch.inference_mode()
    def _write(self, drafts: list[_Draft], decoder: Any, room: int) -> None:
        """Add up to `room` tokens to each draft."""
        for step in range(room):
            chosen = self._choose(decoder.logits, [draft.state for draft in drafts])
            tokens = []
            for draft, token in zip(drafts, chosen, strict=True):
                tokens.append(self._add(draft, token))
            going = [row for row, draft in enumerate(drafts) if not draft.is_done]
            if not going or step == room - 1:
                return
            if 4 * len(going) <= 3 * len(drafts):  # dropping rows copies the cache
                decoder.keep(torch.tensor(going, device=self._device))
                drafts = [drafts[row] for row in going]
                tokens = [tokens[row] for row in going]
            decoder.advance(torch.tensor(tokens, device=self._device))

    def _choose(self, logits: torch.Tensor, states: list[int]) -> list[int]:
        """Pick each row's likeliest allowed token. All numbers count as one, their median.

        Probabilities spread over many near numbers, so the likeliest single one is a noisy guess.
        """
        allowed = self._grammars.allowed[states]
        logits = logits[:, : allowed.shape[1]].nan_to_num()
        probabilities = logits.masked_fill(~allowed, -torch.inf).softmax(-1)
        if not len(self._numbers):
            return probabilities.argmax(-1).tolist()
        cumulative = probabilities[:, self._numbers].cumsum(-1)
        of_any_number = cumulative[:, -1]
        median = self._numbers[(cumulative < of_any_number[:, None] / 2).sum(-1)]
        of_best_word, best_word = probabilities.index_fill(1, self._numbers, 0).max(-1)
        return torch.where(of_any_number > of_best_word, median, best_word).tolist()

    def _add(self, draft: _Draft, chosen: int) -> int:
        """Put the next token into the draft: the prompt's if it has one left, else the model's."""
        if draft.is_done:
            return self._pad
        if draft.prompt:
            draft.tokens.append(draft.prompt.popleft())
            return draft.tokens[-1]
        if len(draft.answer) >= _LONGEST_ANSWER:
            chosen = self._newline[-1]
        draft.tokens.append(chosen)
        draft.answer.append(chosen)
        draft.state = self._grammars.following(draft.state, chosen)
        if "\n" in self._texts[chosen]:
            draft.answers.append(self._text(draft.answer))
            draft.begin_line()
        return chosen

    def _text(self, tokens: list[int]) -> str:
        text = "".join([self._texts[token] for token in tokens])
        if "\ufffd" in text:  # a character may span several tokens
            return self._tokenizer.decode(self._newline + tokens).partition("\n")[2]
        return text
