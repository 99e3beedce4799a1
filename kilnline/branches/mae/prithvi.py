"""The Prithvi-EO-2.0 masked autoencoder, with the reference's state-dict keys.

It is the autoencoder of He et al. (2022), with the time and place of Szwarcman et al. (2024).
Exports hold a copy of this file, so it imports only torch and safetensors.

pixels    (batch, bands, frames, height, width), standardised per band
time      (batch, frames, 2): year, and day of the year with 1 January as 1
location  (batch, 2): latitude and longitude in degrees

A time or location that is None, or NaN in some rows, is left out of the sum there.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Grid = tuple[int, int, int]  # patches along time, height and width


@dataclass(frozen=True)
class Config:
    """Named as the reference's constructor arguments."""

    img_size: Sequence[int]
    patch_size: Sequence[int]
    num_frames: int
    in_chans: int
    embed_dim: int
    depth: int
    num_heads: int
    decoder_embed_dim: int
    decoder_depth: int
    decoder_num_heads: int
    mlp_ratio: float = 4.0
    coords_encoding: Sequence[str] = ("time", "location")
    coords_scale_learn: bool = True
    mask_ratio: float = 0.75
    norm_pix_loss: bool = False

    def grid(self, shape: Sequence[int] | None = None) -> Grid:
        """Count the patches of a `shape` that ends in (frames, height, width), or of a window."""
        sizes = (self.num_frames, *self.img_size) if shape is None else shape[-3:]
        if any(size % side for size, side in zip(sizes, self.patch_size, strict=True)):
            raise ValueError(f"{tuple(sizes)} is no multiple of the patch {self.patch_size}")
        frames, rows, columns = (
            size // side for size, side in zip(sizes, self.patch_size, strict=True)
        )
        return frames, rows, columns


def patchify(pixels: Tensor, patch: Sequence[int]) -> Tensor:
    """Cut pixels into (batch, patches, values). Values go by frame, row, column, then band."""
    for axis, side in zip((4, 3, 2), reversed(patch), strict=True):
        pixels = pixels.unflatten(axis, (-1, side))
    return pixels.permute(0, 2, 4, 6, 3, 5, 7, 1).flatten(4).flatten(1, 3)


def unpatchify(patches: Tensor, patch: Sequence[int], grid: Grid) -> Tensor:
    blocks = patches.unflatten(2, (*patch, -1)).unflatten(1, grid)
    return blocks.permute(0, 7, 1, 4, 2, 5, 3, 6).flatten(6, 7).flatten(4, 5).flatten(2, 3)


def sine_cosine(values: Tensor, width: int) -> Tensor:
    steps = torch.arange(width // 2, dtype=values.dtype, device=values.device)
    angles = values[..., None] * (1.0 / 10_000 ** (steps / (width // 2)))
    return torch.cat([angles.sin(), angles.cos()], -1)


def position_table(grid: Grid, width: int) -> Tensor:
    """Return fixed position codes (1, 1 + patches, width). Row 0, the class token's, is zero."""
    axes = [torch.arange(size, dtype=torch.float64) for size in grid]
    frame, row, column = (axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij"))
    parts = ((column, 6), (row, 6), (frame, 4))  # sixteenths of the width
    table = torch.cat([sine_cosine(axis, width * share // 16) for axis, share in parts], -1)
    return F.pad(table, (0, 0, 1, 0)).float()[None]


def _positions(stored: Tensor, config: Config, grid: Grid) -> Tensor:
    """Return (patches, width), rebuilt for another frame count and resized for another size."""
    frames, *plane = config.grid()
    if grid[0] != frames:
        stored = position_table((grid[0], plane[0], plane[1]), stored.shape[-1]).to(stored.device)
    table = stored[0, 1:]
    if list(grid[1:]) == plane:
        return table
    images = table.unflatten(0, (grid[0], *plane)).permute(0, 3, 1, 2)
    resized = F.interpolate(images, grid[1:], mode="bicubic", align_corners=True)
    return resized.permute(0, 2, 3, 1).flatten(0, 2)


class CoordinateEncoding(nn.Module):
    def __init__(self, width: int, learned: bool) -> None:
        super().__init__()
        self.width = width
        self.scale = nn.Parameter(torch.full((1,), 0.1 if learned else 1.0), learned)

    def forward(self, pairs: Tensor) -> Tensor:
        known = ~pairs.isnan().any(-1, keepdim=True)
        pairs = torch.where(known, pairs.float(), 0.0)  # bfloat16 cannot hold a year
        return sine_cosine(pairs, self.width // 2).flatten(-2) * (self.scale * known)


def _encoding(config: Config, name: str, width: int) -> CoordinateEncoding | None:
    used = name in config.coords_encoding
    return CoordinateEncoding(width, config.coords_scale_learn) if used else None


def _with_coordinates(
    positions: Tensor,
    frames: int,
    time: tuple[nn.Module | None, Tensor | None],
    location: tuple[nn.Module | None, Tensor | None],
) -> Tensor:
    """Add time and place to the positions, which gives (batch or 1, patches, width).

    `time` and `location` are each an encoding and its input.
    """
    by_frame = positions.new_zeros(1, frames, positions.shape[-1])
    for encoding, pairs in (time, location):
        if encoding is not None and pairs is not None:
            by_frame = by_frame + encoding(pairs if pairs.ndim == 3 else pairs[:, None])
    return (positions.unflatten(0, (frames, -1)) + by_frame[:, :, None]).flatten(1, 2)


def _rows(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick (batch, count) indices from (batch or 1, tokens, width)."""
    tokens = tokens.expand(indices.shape[0], -1, -1)
    return tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[-1]))


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # For short rows in bfloat16 on a CPU, the fused kernel's backward pass is slow.
    if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[-2] <= 256:
        return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.heads = heads
        inner = int(width * mlp_ratio)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Return the outputs of the tokens numbered in `wanted`, or by default of all."""
        query, key, value = self.attn["qkv"](self.norm1(x)).chunk(3, dim=-1)
        if wanted is not None:
            x = _rows(x, wanted)
            query = _rows(query, wanted)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (query, key, value)
        )
        mixed = attention(query, key, value)
        x = x + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class Blocks(nn.ModuleList):
    recompute = False  # activation checkpointing

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        for number, block in enumerate(self, 1):
            # Every block but the last must give all tokens, since the next attends to them.
            outputs = wanted if number == len(self) else None
            if self.recompute:
                x = checkpoint(block, x, outputs, use_reentrant=False)
            else:
                x = block(x, outputs)
        return x


class Encoder(nn.Module):
    pos_embed: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.embed_dim
        patch: Any = tuple(config.patch_size)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.register_buffer("pos_embed", position_table(config.grid(), width))
        proj = nn.Conv3d(config.in_chans, width, patch, patch)
        nn.init.xavier_uniform_(proj.weight.view(width, -1))
        self.patch_embed: Any = nn.ModuleDict({"proj": proj})
        self.temporal_embed_enc = _encoding(config, "time", width)
        self.location_embed_enc = _encoding(config, "location", width)
        self.blocks = Blocks(
            Block(width, config.num_heads, config.mlp_ratio) for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(
        self, pixels: Tensor, time: Tensor | None = None, location: Tensor | None = None
    ) -> Tensor:
        """Return features (batch, 1 + patches, width), the class token first. None is hidden."""
        grid = self.config.grid(pixels.shape)
        return self.encode(patchify(pixels, self.config.patch_size), grid, None, time, location)

    def encode(
        self,
        patches: Tensor,
        grid: Grid,
        visible: Tensor | None,
        time: Tensor | None,
        location: Tensor | None,
    ) -> Tensor:
        added = _with_coordinates(
            _positions(self.pos_embed, self.config, grid),
            grid[0],
            (self.temporal_embed_enc, time),
            (self.location_embed_enc, location),
        )
        if visible is not None:
            patches = _rows(patches, visible)
            added = _rows(added, visible)
        # The convolution as a matrix product, so that hidden patches cost nothing.
        proj = self.patch_embed.proj
        x = F.linear(patches, proj.weight.movedim(1, -1).flatten(1), proj.bias) + added
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1)
        return self.norm(self.blocks(x))


class Decoder(nn.Module):
    decoder_pos_embed: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.decoder_embed_dim
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.register_buffer("decoder_pos_embed", position_table(config.grid(), width))
        self.decoder_embed = nn.Linear(config.embed_dim, width)
        self.temporal_embed_dec = _encoding(config, "time", width)
        self.location_embed_dec = _encoding(config, "location", width)
        self.decoder_blocks = Blocks(
            Block(width, config.decoder_num_heads, config.mlp_ratio)
            for _ in range(config.decoder_depth)
        )
        self.decoder_norm = nn.LayerNorm(width)
        self.decoder_pred = nn.Linear(width, math.prod(config.patch_size) * config.in_chans)

    def forward(
        self,
        latent: Tensor,
        grid: Grid,
        visible: Tensor,
        time: Tensor | None,
        location: Tensor | None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Predict the `wanted` patches, or all. `visible` gives each latent's patch number."""
        seen = self.decoder_embed(latent).to(self.mask_token.dtype)
        x = self.mask_token.expand(seen.shape[0], math.prod(grid), -1)
        x = x.scatter(1, visible[..., None].expand(-1, -1, x.shape[-1]), seen[:, 1:])
        x = x + _with_coordinates(
            _positions(self.decoder_pos_embed, self.config, grid),
            grid[0],
            (self.temporal_embed_dec, time),
            (self.location_embed_dec, location),
        )
        x = torch.cat([seen[:, :1], x], 1)
        # The class token is first, and is not predicted.
        x = self.decoder_blocks(x)[:, 1:] if wanted is None else self.decoder_blocks(x, wanted + 1)
        return self.decoder_pred(self.decoder_norm(x))


class Output(NamedTuple):
    error: Tensor  # squared error, summed over the scored pixels and averaged over the bands
    scored: Tensor  # how many pixels are hidden and usable
    patches: Tensor  # the prediction: (batch, patches, values)
    hidden: Tensor  # (batch, patches), 1 where hidden
    latent: Tensor  # (batch, 1 + visible patches, width)

    @property
    def loss(self) -> Tensor:
        return self.error / self.scored


class PrithviMAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def visible_patches(self, noise: Tensor) -> Tensor:
        """Choose the patches with the least `noise` (batch, patches), in ascending order of it."""
        kept = int(noise.shape[1] * (1 - self.config.mask_ratio))
        return noise.argsort(dim=1, stable=True)[:, :kept]

    def forward(
        self,
        pixels: Tensor,
        time: Tensor | None = None,
        location: Tensor | None = None,
        visible: Tensor | None = None,
        usable: Tensor | None = None,
        hidden_only: bool = False,
    ) -> Output:
        """Predict all patches from those numbered in `visible` (by default, a random draw).

        The loss leaves out pixels where `usable` (batch, frames, height, width) is false.
        With `hidden_only` the loss is the same and costs less, but `patches` lacks the visible.
        """
        config = self.config
        grid = config.grid(pixels.shape)
        patches = patchify(pixels, config.patch_size)
        if visible is None:
            visible = self.visible_patches(torch.rand(patches.shape[:2], device=pixels.device))
        latent = self.encoder.encode(patches, grid, visible, time, location)
        hidden = patches.new_ones(patches.shape[:2]).scatter(1, visible, 0.0)
        weights = hidden[:, :, None].expand(-1, -1, math.prod(config.patch_size))
        if usable is not None:
            weights = weights * patchify(usable[:, None], config.patch_size)
        wanted = None
        if hidden_only:
            wanted = hidden.argsort(dim=1, stable=True)[:, visible.shape[1] :]
            patches = _rows(patches, wanted)
            weights = _rows(weights, wanted)
        predicted = self.decoder(latent, grid, visible, time, location, wanted).float()
        target = patches.unflatten(2, (-1, config.in_chans))
        weights = weights[..., None]
        if config.norm_pix_loss:
            target = _normalised(target, weights)
        error = ((predicted.view_as(target) - target).square() * weights).sum() / config.in_chans
        return Output(error, weights.sum(), predicted, hidden, latent)


def _normalised(target: Tensor, weights: Tensor) -> Tensor:
    """Normalise each patch by the mean and the unbiased variance of its scored values."""
    count = weights.sum((2, 3), keepdim=True) * target.shape[3]
    centred = target - (target * weights).sum((2, 3), keepdim=True) / count.clamp_min(1)
    variance = (centred.square() * weights).sum((2, 3), keepdim=True) / (count - 1).clamp_min(1)
    return centred / (variance + 1e-6).sqrt()


def load(folder: str | Path) -> PrithviMAE:
    """Load a model from a folder with config.json and model.safetensors."""
    stored = json.loads(Path(folder, "config.json").read_text())
    config = Config(**{field.name: stored[field.name] for field in fields(Config)})
    model = PrithviMAE(config)
    model.load_state_dict(load_file(Path(folder, "model.safetensors")))
    return model.eval()
