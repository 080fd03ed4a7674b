"""Trains the line recognizer with the CTC loss, on lines that are rendered as they are needed."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tiwizi.dataset_builders.ocr.network import LAYERS, Network
from tiwizi.dataset_builders.ocr.rendering import LineGenerator, Vocabulary
from tiwizi.utils.logging import logger

Batch = tuple[Tensor, Tensor, Tensor]
MUON_LEARNING_RATE, ADAM_LEARNING_RATE = 0.02, 0.004
MOMENTUM, WEIGHT_DECAY = 0.9, 0.03
WARMUP_STEPS = 30
LOG_COUNT = 20


class LineBatches(IterableDataset[Batch]):
    """An endless stream of `(images, concatenated labels, label lengths)`."""

    def __init__(self, vocabulary: Vocabulary, font_paths: Sequence[Path], batch_size: int) -> None:
        self.vocabulary, self.font_paths, self.batch_size = vocabulary, font_paths, batch_size

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        generator = LineGenerator(self.vocabulary, self.font_paths, seed=worker.id if worker else 0)
        classes = {character: index for index, character in enumerate(self.vocabulary.alphabet, 1)}
        while True:
            images, texts = zip(*(generator.generate_line() for _ in range(self.batch_size)), strict=True)
            yield (
                torch.from_numpy(np.stack(images)[:, None]),
                torch.tensor([classes[character] for text in texts for character in text]),
                torch.tensor(list(map(len, texts))),
            )


class TrainableNetwork(nn.Module):
    """`Network` with batch normalization, `width` channels and an output for each character of `alphabet`."""

    def __init__(self, alphabet: str, width: int) -> None:
        super().__init__()
        self.alphabet = alphabet
        channels = [1, *(round(layer.width_ratio * width) for layer in LAYERS)]
        self.blocks = nn.Sequential()
        for layer, inputs, outputs in zip(LAYERS, channels, channels[1:], strict=False):
            convolution = nn.Conv2d(
                inputs, outputs, layer.kernel, layer.stride, layer.padding, (1, layer.dilation), bias=False
            )
            self.blocks.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)))
        self.classifier = nn.Conv2d(width, len(alphabet) + 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return `(frames, lines, classes)` log-probabilities."""
        features = images
        for block in self.blocks:
            output = block(features)
            features = features + output if output.shape == features.shape else output
        log_probabilities: Tensor = self.classifier(features)[:, :, 0].permute(2, 0, 1).log_softmax(2)
        return log_probabilities

    def export_network(self) -> Network:
        """Return the network for inference, with each normalization folded into its convolution."""
        self.eval().cpu()
        blocks: list[Any] = list(self.blocks)
        layers: list[Any] = [fuse_conv_bn_eval(block[0], block[1]) for block in blocks]
        layers.append(self.classifier)
        return Network(
            self.alphabet,
            [layer.weight.detach().permute(2, 3, 1, 0).contiguous().numpy() for layer in layers],
            [layer.bias.detach().numpy() for layer in layers],
        )


@torch.no_grad()
def _apply_muon_step(weights: Sequence[Tensor], momenta: Sequence[Tensor], learning_rate: float) -> None:
    """Update `weights` with Muon. torch's version rejects convolutions, and its bfloat16 is slow on a CPU."""
    for weight, momentum in zip(weights, momenta, strict=True):
        assert weight.grad is not None
        momentum.lerp_(weight.grad, 1 - MOMENTUM)
        update = weight.grad.lerp(momentum, MOMENTUM).flatten(1)
        update = update / (update.norm() + 1e-7)
        for _ in range(4):  # Newton-Schulz iterations, which orthogonalize the update.
            gram = update @ update.T
            polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            update = torch.addmm(update, polynomial, update, beta=3.4445)
        weight.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(update.view(weight.shape), alpha=learning_rate)
        weight.grad = None


def train_network(
    vocabulary: Vocabulary, font_paths: Sequence[Path], *, minutes: float, width: int, workers: int = 0
) -> Network:
    """Train a network of `width` channels for `minutes`, on a CUDA GPU if there is one.

    `workers` processes render the lines; with 0, the training process does.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    batch_size = 96 if device.type == "cuda" else 24
    torch.manual_seed(0)
    model = TrainableNetwork(vocabulary.alphabet, width)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    hidden_weights = [weight for weight in model.blocks[1:].parameters() if weight.ndim == 4]
    momenta = [torch.zeros_like(weight) for weight in hidden_weights]
    other_weights = [weight for weight in model.parameters() if weight not in set(hidden_weights)]
    adam = torch.optim.AdamW(other_weights, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    batches = DataLoader(LineBatches(vocabulary, font_paths, batch_size), None, num_workers=workers)
    start_time, losses, log_count = time.monotonic(), [], 0
    for step, (images, labels, lengths) in enumerate(batches, 1):
        progress = min((time.monotonic() - start_time) / (60 * minutes), 1)
        schedule = min(step / WARMUP_STEPS, 1) * (1 - progress)
        output = model(images.to(device))
        frame_counts = torch.full_like(lengths, len(output))
        loss = nn.functional.ctc_loss(
            output, labels.to(device), frame_counts, lengths, reduction="sum", zero_infinity=True
        ) / len(labels)
        loss.backward()
        adam.param_groups[0]["lr"] = ADAM_LEARNING_RATE * schedule
        adam.step()
        adam.zero_grad()
        _apply_muon_step(hidden_weights, momenta, MUON_LEARNING_RATE * schedule)
        losses.append(loss.detach())
        if progress * LOG_COUNT >= log_count + 1:
            mean_loss = float(torch.stack(losses).mean())
            logger.info(f"{progress:.0%}: {step * batch_size:,} lines, loss {mean_loss:.4f} per character")
            losses, log_count = [], int(progress * LOG_COUNT)
        if progress == 1:
            break
    return model.export_network()
