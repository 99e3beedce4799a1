"""Scenes and tokenizer -> token files."""

from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_folder
from kilnline.physics.data.store import SPLITS
from kilnline.physics.encoding.codec import Codec
from kilnline.physics.encoding.corpus import packed_rows
from kilnline.physics.settings import Settings
from kilnline.project.stage import Stage
from kilnline.tokens.bpe import PAD, load_tokenizer
from kilnline.tokens.packed import write_token_files


def run(stage: Stage[Settings]) -> None:
    paths, block_size = stage.paths, stage.settings.tokenize.block_size
    tokenizer, codec = load_tokenizer(paths.tokenizer), Codec.load(paths.tokenizer)
    splits = {
        split: packed_rows(paths.dataset, split, codec, tokenizer, block_size, stage.runtime)
        for split in SPLITS
    }
    with atomic_folder(paths.tokens) as folder:
        size, pad = tokenizer.get_vocab_size(), tokenizer.token_to_id(PAD)
        counts = write_token_files(folder, splits, block_size, size, pad)
        for split in SPLITS:
            if not counts[split]["documents"]:
                raise KilnlineError(
                    f"physics.source: too little happens in the {split} scenes to make one "
                    "example. Give more scenes, with bodies that touch."
                )
    print(
        f"{counts['train']['tokens']:,} training tokens in {counts['train']['documents']:,} steps"
    )
