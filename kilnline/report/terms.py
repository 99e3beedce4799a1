"""A line on each headline and baseline, for a reader who has not seen the manual."""

from kilnline.scoring.evaluation import Evaluation

# By branch, and then by how a name starts.
_TERMS = {
    "physics": {
        "error over the best baseline's": "How far the predicted bodies are from the true ones, "
        "divided by the same distance for the best baseline. Below 1, the model wins.",
        "error in pixels": "How far the predicted bodies are from the true ones. A baseline is "
        "exact on these scenes, so no ratio to it is defined.",
        "untrained": "The same model with random weights, which shows what the codec does alone.",
        "copy": "Nothing moves.",
        "linear": "Every body keeps its velocity.",
        "ballistic": "Falling bodies keep falling until they reach the floor, and the others keep "
        "their velocity.",
        "pymunk": "No baseline, but the limit: the simulator that made the scenes, restarted from "
        "the frames that the model is given.",
    },
    "text": {
        "bits per byte": "The size to which the model could compress text that it never saw, where "
        "8 is no compression. Unlike loss, it compares models with different tokenizers.",
        "starting model": "The checkpoint before this run trained it.",
        "4-gram": "Guesses each token from the three before it, by counting what followed them in "
        "the training text. It takes seconds to fit, and a small network can lose to it.",
        "unigram": "Guesses each token by how common it is in the training text, with no context.",
        "xz": "The xz compressor, after it has read up to 8 MB of the training text.",
    },
    "mae": {
        "masked MSE": "The mean squared error of the pixels that were hidden from the model, in "
        "standardised units. Always guessing a band's mean scores about 1.",
        "band mean": "Guesses each band's mean over the training images.",
        "visible dates' mean": "Guesses the mean of the same pixel on the dates that show it.",
        "spatial interpolation": "Guesses from the visible pixels of the same date, with more "
        "weight on the nearer ones.",
    },
    "agent": {
        "mean reward": "What the environment pays for an answer, on cases that were never trained "
        "on.",
        "random": "Picks any valid action, each with the same chance.",
        "always": "Gives this decision on every case.",
        "oracle": "Knows the right answer, and so shows the most that a policy can get.",
    },
}


def explanations(branch: str, evaluation: Evaluation) -> dict[str, str]:
    """For the headline, and for the methods in the first table."""
    methods = [str(row[0]) for table in evaluation.tables[:1] for row in table.rows]
    found = {}
    for start, text in _TERMS.get(branch, {}).items():
        if names := [one for one in (evaluation.headline.name, *methods) if one.startswith(start)]:
            found[", ".join(names)] = text
    return found
