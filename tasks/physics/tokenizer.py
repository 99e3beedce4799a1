"""Scenes as text -> BPE."""

from collections.abc import Iterator

from kilnline.core.files import atomic_folder, write_json
from kilnline.physics.data.store import SceneStore
from kilnline.physics.encoding.codec import Codec, word_tokens
from kilnline.physics.encoding.corpus import scene_texts
from kilnline.physics.encoding.words import WORDS
from kilnline.physics.settings import Settings
from kilnline.project.stage import Stage
from kilnline.tokens.bpe import save_tokenizer, train_bpe
from kilnline.tokens.statistics import length_statistics


def run(stage: Stage[Settings]) -> None:
    settings, store = stage.settings.tokenizer, SceneStore(stage.paths.dataset, "train")
    codec = Codec(settings.neighbours, settings.steps_per_scene)
    lengths = []

    def texts() -> Iterator[str]:
        yield "".join(WORDS)  # so that a value which these scenes lack still gets its token
        for text, length in scene_texts(store, codec, settings.max_scenes, stage.runtime):
            lengths.append(length)
            yield text

    tokenizer = train_bpe(texts(), settings.vocab_size)
    word_tokens(tokenizer)  # refuses a BPE that splits a word
    with atomic_folder(stage.paths.tokenizer) as folder:
        save_tokenizer(tokenizer, folder)
        codec.save(folder)
    statistics = length_statistics(lengths, tokenizer.get_vocab_size(), "scene")
    write_json(stage.paths.reports / "TOKENIZER_STATS.json", statistics)
