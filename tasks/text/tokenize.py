"""Corpus and tokenizer -> token files."""

from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_folder
from kilnline.project.stage import Stage
from kilnline.text.data.corpus import SPLITS, read_documents
from kilnline.text.encoding.documents import encode_documents
from kilnline.text.settings import Settings
from kilnline.tokens.bpe import PAD, load_tokenizer
from kilnline.tokens.packed import write_token_files


def run(stage: Stage[Settings]) -> None:
    tokenizer, block_size = (
        load_tokenizer(stage.paths.tokenizer),
        stage.settings.tokenize.block_size,
    )
    splits = {
        split: encode_documents(tokenizer, read_documents(stage.paths.dataset, split))
        for split in SPLITS
    }
    with atomic_folder(stage.paths.tokens) as folder:
        size, pad = tokenizer.get_vocab_size(), tokenizer.token_to_id(PAD)
        tokens = write_token_files(folder, splits, block_size, size, pad)["train"]["tokens"]
        if tokens <= block_size:
            raise KilnlineError(
                f"text.tokenize.block_size: the corpus has {tokens} training tokens, less than one "
                f"block of {block_size}. Give more text, or lower the block size."
            )
    print(f"{tokens:,} training tokens")
