"""A small network that works on pixels, and corrects the autoencoder's patches.

A transformer must squeeze each patch through one token, and on a small archive it never learns to
carry a street from one date to the next. This network moves pixels instead. For each pixel it takes
a weighted mean of the other dates, shifts that to fit the known pixels nearby, and blends it with
interpolation and with the transformer's guess. It learns only the weights and a small correction.
Untrained, it already interpolates, so scores count that, `blend`, among the baselines.

Exports hold a copy of this file, so it imports only torch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NEAR, _FAR = 3.0, 1.0  # powers for `spread`: how fast a pixel's weight falls with distance
_STAGES = 2
_HEADS = 2
_CANDIDATES = 2 * _HEADS + 1  # each head's mean, plain and shifted, and the transformer's guess
_USUAL_GAP = 30.0  # days, assumed where a date is unknown


def spread(values: Tensor, known: Tensor, power: Tensor | float) -> tuple[Tensor, Tensor]:
    """Normalised convolution (Knutsson and Westin, 1993) of (..., bands, height, width).

    Gives the mean of the known values by a weight that falls with distance, and the total weight.
    """

    def weights(side: int) -> Tensor:
        positions = torch.arange(side, device=values.device)
        return (1 + (positions[:, None] - positions).square() / 2) ** -power

    down, across = map(weights, values.shape[-2:])
    sums = down @ (torch.cat([values * known, known], -3) @ across)
    weight = sums[..., -1:, :, :] + 1e-12
    return sums[..., :-1, :, :] / weight, weight


class Stage(nn.Module):
    """One round of corrections to the unknown pixels.

    Images are (batch, frames, bands, height, width), and the state has its channels last.
    """

    def __init__(self, bands: int, width: int) -> None:
        super().__init__()
        self.log_powers = nn.Parameter(torch.tensor([2.5, 1.0]).log())  # a near and a far head
        self.by_date = nn.Sequential(
            nn.Linear(7 + 2 * bands, width), nn.GELU(), nn.Linear(width, _HEADS)
        )
        self.by_pixel = nn.Linear(width, _HEADS)
        self.read = nn.Linear(_CANDIDATES * bands + _HEADS + 2, width)
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mix = nn.Linear(width, width)
        self.out = nn.Linear(width, _CANDIDATES + bands)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(
        self,
        images: Tensor,
        state: Tensor,
        known: Tensor,
        support: Tensor,
        pairs: Tensor,
        guess: Tensor,
    ) -> tuple[Tensor, Tensor]:
        bands = images.shape[2]
        # Each head proposes its mean of the other dates, as it is and shifted to fit known pixels.
        by_date = self._date_weights(images, known.amax((-1, -2)), pairs)
        by_pixel = self.by_pixel(state).movedim(-1, 2).clamp(-10, 10).exp() * (0.1 + 0.9 * known)
        sources = torch.cat([images, support, torch.ones_like(known)], 2)
        changes = []
        supports = []
        for head in range(_HEADS):
            sums = by_date[..., head] @ (sources * by_pixel[:, :, head, None]).flatten(2)
            sums, weight = sums.view_as(sources).split([bands + 1, 1], 2)
            mean, its_support = (sums / (weight + 1e-12)).split([bands, 1], 2)
            change = mean - images
            misfit, _ = spread(change, known, self.log_powers[head].exp())
            changes += [change, change - misfit]
            supports.append(its_support)
        changes.append(guess - images)

        # A small convolutional network reads the proposals, and gives each a gate.
        evidence = torch.cat([*changes, *supports, support, known], 2)
        state = state + self.read(evidence.movedim(2, -1))
        around = self.local(state.flatten(0, 1).movedim(-1, 1)).movedim(1, -1).reshape_as(state)
        state = state + F.relu(self.mix(F.relu(around)))
        outputs = self.out(state).movedim(-1, 2).contiguous()
        gates, correction = outputs.split([_CANDIDATES, bands], 2)
        step = 0.3 * correction
        for gate, change in zip(gates.split(1, 2), changes, strict=True):
            step = step + gate * change
        return images + step * (1 - known), state

    def _date_weights(self, images: Tensor, seen: Tensor, pairs: Tensor) -> Tensor:
        """Weigh each other date as a source, by how near, alike and hazy it is.

        The shape is (batch, frames, source frames, heads).
        """
        frames = images.shape[1]
        mean = images.mean((-1, -2))
        centred = (images - mean[..., None, None]).flatten(2)
        covariance = centred @ centred.mT / centred.shape[-1]
        deviation = (covariance.diagonal(dim1=1, dim2=2) + 1e-3).sqrt()
        usual = (mean * seen).sum(1, True) / seen.sum(1, True).clamp_min(1)
        described = [
            pairs,
            (covariance / deviation[:, None] / deviation[:, :, None])[..., None],
            (deviation[:, None] / deviation[:, :, None]).log()[..., None],
            (mean[:, None] - mean[:, :, None]).abs().asinh(),
            (mean - usual).asinh()[:, None].expand(-1, frames, -1, -1),
        ]
        # It starts as weighting by inverse distance in time.
        logits = self.by_date(torch.cat(described, -1)) - 2 * pairs[..., :1]
        others = 1 - torch.eye(frames, device=images.device)
        return logits.clamp(-15, 15).exp() * seen[:, None] * others[..., None]


class Refiner(nn.Module):
    def __init__(self, bands: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.read = nn.Linear(2 * bands + 2, width)
        self.stages = nn.ModuleList(Stage(bands, width) for _ in range(_STAGES))

    def forward(self, pixels: Tensor, known: Tensor, time: Tensor, guess: Tensor) -> Tensor:
        """Complete `pixels` (batch, bands, frames, height, width), of which only `known` are read.

        `known` is (batch, frames, height, width), and `guess` is the autoencoder's image. Frames
        are in order of `time` (batch, frames, 2), which is NaN where it is unknown.
        """
        known = known[:, :, None].float()
        images = pixels.transpose(1, 2) * known
        guess = guess.transpose(1, 2)
        pairs = _pairs(time, known)
        near, weight = _interpolated(images, known, pairs, _NEAR)
        far, _ = _interpolated(images, known, pairs, _FAR)
        images = torch.where(known > 0, images, near)
        support = (weight + 1e-6).log() / 7 + 1  # from -1, far from all known pixels, to about 1
        evidence = torch.cat([images.asinh(), images - far, support, known], 2)
        state = self.read(evidence.movedim(2, -1))
        for stage in self.stages:
            images, state = stage(images, state, known, support, pairs, guess)
        return images.transpose(1, 2)


def blend(pixels: Tensor, known: Tensor, time: Tensor) -> Tensor:
    """Complete `pixels` as a refiner does before it has learnt anything, with the same shapes."""
    known = known[:, :, None].float()
    images = pixels.transpose(1, 2) * known
    near, _ = _interpolated(images, known, _pairs(time, known), _NEAR)
    return torch.where(known > 0, images, near).transpose(1, 2)


def _interpolated(
    images: Tensor, known: Tensor, pairs: Tensor, power: float
) -> tuple[Tensor, Tensor]:
    """Spread each date's known pixels. A date that shows nothing takes the others', by nearness."""
    own, weight = spread(images, known, power)
    seen = known.amax((-1, -2))
    shares = (-2 * pairs[..., 0]).exp() * seen.mT
    shares = shares / (shares.sum(-1, True) + 1e-9)
    from_others = (shares @ own.flatten(2)).view_as(own)
    return torch.where(seen[..., None, None] > 0, own, from_others), weight


def _pairs(time: Tensor, known: Tensor) -> Tensor:
    """Describe how each two dates relate, as (batch, frames, source frames, 5)."""
    apart = time[:, None] - time[:, :, None]
    days = (365.25 * apart[..., 0] + apart[..., 1]).abs()
    frame = torch.arange(time.shape[1], device=time.device)
    described = (
        ((days.nan_to_num(_USUAL_GAP) + 1) / _USUAL_GAP).log() / 2,  # their gap
        (~days.isnan()).float(),  # whether that is known
        ((frame[:, None] - frame).abs() == 1).float(),  # whether they are neighbours
        known.amax((-1, -2)),  # whether the date shows any ground
        known.mean((-1, -2)).mT,  # how much the source shows
    )
    return torch.stack(torch.broadcast_tensors(*described), -1)
