"""Training, saving and loading a byte-level BPE (Sennrich et al., 2016), and its statistics."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.files import write_text
from kilnline.core.formats import Format
from kilnline.tokens.splitting import SPACED_WORD

PAD = "<pad>"
BOS = "<bos>"
EOS = "<eos>"
SPECIAL_TOKENS = (PAD, BOS, EOS)
TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
FOREIGN = "from_checkpoint"  # an option: the tokenizer came with someone else's model
_ROLES = ("pad_token", "bos_token", "eos_token")
# transformers reads this file and ignores the two keys that version the folder.
TOKENIZER_CONFIG = Format("kilnline-tokenizer", 1)
_USUAL_OPTIONS: dict[str, Any] = {
    "pad_token": PAD,
    "bos_token": BOS,
    "eos_token": EOS,
    "split_special_tokens": True,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def split_at_spaces() -> Any:
    """Return a pre-tokenizer that, unlike GPT-2's, keeps a number together with its sign."""
    words = pre_tokenizers.Split(Regex(SPACED_WORD), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([words, as_bytes])


def train_bpe(texts: Iterable[str], vocab_size: int, splitter: Any = None) -> Tokenizer:
    """Train a BPE, with only word counts in memory. It is smaller if the merges run out."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.encode_special_tokens = True
    return tokenizer


def options_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return what transformers keeps beside a tokenizer: its tokens' roles and its template."""
    return _USUAL_OPTIONS | getattr(tokenizer, "options", {})


def set_options(tokenizer: Tokenizer, **options: Any) -> None:
    """Keep options on the tokenizer itself, so that they travel and are saved with it."""
    options = options_of(tokenizer) | options
    if options.get("chat_template"):  # whose special tokens transformers must see
        options["split_special_tokens"] = False
    vars(tokenizer)["options"] = options


def as_transformers(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer as `AutoTokenizer` would load it from an export."""
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options_of(tokenizer))


def special_ids(tokenizer: Tokenizer) -> tuple[int, int, int]:
    """Return the ids of <pad>, <bos> and <eos>. In a foreign tokenizer, all may be one token."""
    names = [options_of(tokenizer)[role] for role in _ROLES]
    pad, bos, eos = map(tokenizer.token_to_id, names)
    if pad is None or bos is None or eos is None:
        raise KilnlineError(
            f"tokenizer.json lacks one of {', '.join(names)}. Use the one that the "
            "tokenizer stage wrote."
        )
    return pad, bos, eos


def begin_with_bos(tokenizer: Tokenizer) -> None:
    """Make `encode` start a prompt as documents start in training. It never adds <eos>."""
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_str(pretty=True).encode())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **options_of(tokenizer)}
    template = config.pop("chat_template", None)
    if template:
        write_text(folder / TEMPLATE_FILE, template)
    TOKENIZER_CONFIG.write(folder / CONFIG_FILE, config)


def load_tokenizer(folder: Path) -> Tokenizer:
    config = TOKENIZER_CONFIG.read(folder / CONFIG_FILE)
    tokenizer = read_tokenizer_file(folder / TOKENIZER_FILE)
    options = {key: config[key] for key in (*_USUAL_OPTIONS, FOREIGN) if key in config}
    if (folder / TEMPLATE_FILE).is_file():
        options["chat_template"] = _read_template(folder / TEMPLATE_FILE)
    set_options(tokenizer, **options)
    return tokenizer


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise KilnlineError(
            f"{path} is damaged: byte {error.start} is not UTF-8. {RESTORE}"
        ) from None


def read_tokenizer_file(path: Path) -> Tokenizer:
    content = path.read_bytes()
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises bare Exceptions
        raise KilnlineError(
            f"{path} is not a tokenizer.json ({error}). Give a file that `tokenizers` saved."
        ) from None
    return prepared(tokenizer)


def prepared(tokenizer: Tokenizer) -> Tokenizer:
    """Turn off whatever would make a tokenizer give more or less than the text's own tokens."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "<eos>" inside a user's text is only text
    return tokenizer


def length_statistics(lengths: Iterable[int], vocab_size: int, unit: str) -> dict[str, int]:
    """Summarise lengths in tokens. `unit` is what each of them measures, such as "scene"."""
    values, counts = np.array(sorted(Counter(lengths).items())).T
    cumulative = np.cumsum(counts)
    median, p90 = values[np.searchsorted(cumulative, np.array([0.5, 0.9]) * cumulative[-1])]
    return {
        "vocab_size": vocab_size,
        f"median_tokens_per_{unit}": int(median),
        f"p90_tokens_per_{unit}": int(p90),
        "max_tokens": int(values[-1]),
        f"n_train_{unit}s": int(cumulative[-1]),
    }
