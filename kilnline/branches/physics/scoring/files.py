"""`kilnline score` on scene files, for a physics export or for any causal language model."""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from kilnline.branches.physics.codecs.registry import is_text_codec, new_codec, stored_codec
from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.data.settings import (
    CONTEXTS,
    FRAMES,
    HORIZON,
    LONG_HORIZON,
    MOTION,
    SCORED_FRAMES,
    TokenizerSettings,
)
from kilnline.branches.physics.data.store import SCENES
from kilnline.branches.physics.model.doubts import naming_crowds, print_doubts
from kilnline.branches.physics.model.predictor import (
    MODEL,
    Predictor,
    require_scale,
    trained_and_untrained,
)
from kilnline.branches.physics.model.ranges import RANGES_KEY, USUAL, Ranges
from kilnline.branches.physics.model.trained import Trained, trained_by_model
from kilnline.branches.physics.scoring.credit import who_does_what
from kilnline.branches.physics.scoring.summary import summarise
from kilnline.branches.physics.scoring.trials import run_long_trials, run_trials
from kilnline.branches.physics.sources.files import read_file, scene_files
from kilnline.config.schema import build
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import outputs_around
from kilnline.core.unread import print_notes
from kilnline.engine.devices import pick_device
from kilnline.export.folder import read_export
from kilnline.lm.locate import find_model
from kilnline.lm.pretrained import load_pretrained
from kilnline.scoring.evaluation import Evaluation
from kilnline.tokens.pretrained import open_tokenizer

Scores = tuple[Evaluation, dict[str, Any]]


class SceneFiles:
    """The scenes in a file, an archive or a folder, and how far to roll them out."""

    def __init__(self, source: Path, scale: float, long_horizon: int | None) -> None:
        require_scale(scale, "--scale")
        self._scale = scale
        self._horizon = LONG_HORIZON if long_horizon is None else long_horizon
        if self._horizon != 0 and self._horizon <= HORIZON:
            raise KilnlineError(
                f"--long-horizon is {self._horizon}. Give more than {HORIZON}, or 0."
            )
        frames = max(SCORED_FRAMES, CONTEXTS[0] + self._horizon)
        raws = (raw for path in scene_files(source) for raw in read_file(path, str(path)))
        notes = Counter[str]()
        self._given = []
        for raw in raws:
            self._given.append((raw.place, raw.parse(frames, SCORED_FRAMES, notes)))
        print_notes(notes, "warning: ")
        if not self._given:
            raise KilnlineError(f"{source} holds no scenes. Check the path.")

    def score_export(self, export: Path, device: str, trust_remote_code: bool) -> Scores:
        ranges = USUAL
        if not outputs_around(export, SCENES):  # only an export has its own, and a manifest
            ranges = read_export(export, "physics").get(RANGES_KEY, USUAL)
        predictors = trained_and_untrained(export, export, device, trust_remote_code)
        return self._score(predictors, export, trained_by_model(export), ranges)

    def score_language_model(
        self, name: str, codec: str | None, device: str, trust_remote_code: bool
    ) -> Scores:
        """A model that was not made for scenes reads a codec's text with its own tokenizer."""
        settings = build(TokenizerSettings, {"codec": codec or MOTION}, "--codec")
        if not is_text_codec(settings.codec):
            raise KilnlineError(
                f"--codec: only a model that was trained with {codec} can use it. Give {MOTION}, "
                f"{FRAMES} or a function of your own."
            )
        folder = find_model(name, "text", "MODEL").folder
        tokenizer = open_tokenizer(folder, name)
        model = load_pretrained(folder, tokenizer, name, trust_remote_code=trust_remote_code)
        with tempfile.TemporaryDirectory() as scratch:
            new_codec(settings).save(Path(scratch))
            predictor = Predictor(model.to(pick_device(device)), tokenizer, Path(scratch))
            return self._score({MODEL: predictor}, Path(scratch), trained_by_model(folder), USUAL)

    def _score(
        self, predictors: dict[str, Predictor], codec_folder: Path, trained: Trained, ranges: Ranges
    ) -> Scores:
        given, notes = self._held_out(trained)
        places = [place for place, _ in given]
        print_doubts(places, [scene for _, scene in given], ranges, self._scale)
        scenes = [scene.scaled(self._scale) for _, scene in given]
        with naming_crowds([place for place in places for _ in CONTEXTS]):
            trials = run_trials(scenes, predictors)
        long = run_long_trials(scenes, predictors, self._horizon)
        if self._horizon and not long:
            print(f"no scene has the frames for a rollout of {self._horizon}", file=sys.stderr)
        notes = [who_does_what(codec_folder), *notes, *trained.caveats()]
        codec = stored_codec(codec_folder)
        evaluation, metrics = summarise(trials, trained.types, long, notes, codec == FRAMES)
        dropped = len(self._given) - len(given)
        return evaluation, {"codec": codec, **metrics, "training_scenes_dropped": dropped}

    def _held_out(self, trained: Trained) -> tuple[list[tuple[str, Scene]], list[str]]:
        """Return the scenes to score, and a sentence on those that the model was trained on."""
        new = [
            (place, scene)
            for place, scene in self._given
            if scene.scaled(self._scale).motion_id() not in trained.motion_ids
        ]
        if not new:
            sentence = "The model was trained on all of these scenes, so this is no held-out score."
            print(f"warning: {sentence}", file=sys.stderr)
            return self._given, [sentence]
        repeats = len(self._given) - len(new)
        sentence = f"{repeats:,} scene(s) that the model was trained on are left out."
        return new, [sentence] if repeats else []
