"""Small masking denoisers, which expose both classes to the artifacts of neural enhancement."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# The STFT frame in samples, and the magnitude exponent of the loss, of each denoiser. A lower
# exponent suppresses more.
VARIANTS = (320, 0.3), (400, 0.2), (512, 0.5)
WIDTH, DILATIONS = 384, (1, 2, 4, 8)
LEARNING_RATE = 0.002


class Denoiser(nn.Module):
    """A residual temporal convolution network that predicts a gain per frequency bin and frame."""

    def __init__(self, frame_samples: int, exponent: float) -> None:
        super().__init__()
        bin_count = frame_samples // 2 + 1
        self.window, self._exponent = nn.Buffer(torch.hann_window(frame_samples)), exponent
        self.input, self.output = nn.Conv1d(bin_count, WIDTH, 1), nn.Conv1d(WIDTH, bin_count, 1)
        self.layers = nn.ModuleList(
            nn.Conv1d(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation)
            for dilation in DILATIONS
        )

    def forward(self, noisy: Tensor) -> Tensor:
        """Return the enhanced [blocks, samples], for input at about unit variance."""
        frame_samples, spectra = len(self.window), self._enhance_spectra(noisy)
        return torch.istft(spectra, frame_samples, window=self.window, length=noisy.shape[1])

    def compute_loss(self, noisy: Tensor, clean: Tensor) -> Tensor:
        enhanced, expected = (
            (spectra.abs() + 1e-4) ** self._exponent
            for spectra in (self._enhance_spectra(noisy), self._compute_spectra(clean))
        )
        return functional.mse_loss(enhanced, expected)

    def _enhance_spectra(self, noisy: Tensor) -> Tensor:
        spectra = self._compute_spectra(noisy)
        levels = (spectra.abs() + 1e-3).log()
        x = self.input((levels - levels.mean(2, keepdim=True) / 2) / 2)
        for layer in self.layers:
            x = x + layer(functional.gelu(x)) / 2
        return spectra * 1.2 * torch.sigmoid(self.output(functional.gelu(x)))

    def _compute_spectra(self, audio: Tensor) -> Tensor:
        return torch.stft(audio, len(self.window), window=self.window, return_complex=True)


def train_denoisers(
    draw_pairs: Callable[[], tuple[Tensor, Tensor]], step_count: int, device: torch.device
) -> list[Denoiser]:
    """Return a denoiser per variant. `draw_pairs` returns noisy blocks and their clean versions."""
    torch.manual_seed(0)
    denoisers = [Denoiser(*variant).to(device) for variant in VARIANTS]
    optimizer = torch.optim.AdamW(nn.ModuleList(denoisers).parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count)
    for _ in range(step_count):
        noisy, clean = draw_pairs()
        optimizer.zero_grad()
        torch.autograd.backward([denoiser.compute_loss(noisy, clean) for denoiser in denoisers])
        optimizer.step()
        schedule.step()
    return denoisers
