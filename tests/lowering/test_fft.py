import pytest
import torch
from harness import matches_cpu
from torch import fft


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_more_axes_than_xla_takes_at_once(norm):
    def transforms(z):
        return fft.fftn(z, norm=norm), fft.ifftn(z, norm=norm), fft.rfftn(z.real, dim=(3, 0, 2, 1), norm=norm)

    matches_cpu(transforms, torch.randn(2, 3, 4, 5, dtype=torch.complex128))


def test_real_results_ignore_what_is_not_hermitian():
    matches_cpu(lambda z: (fft.irfft2(z), fft.irfft(z, 7, 0), fft.hfft(z)), torch.randn(4, 5, dtype=torch.complex64))


def test_gradients():
    def gradient(x):
        return torch.autograd.grad(fft.irfft(fft.rfft(x) ** 2).sum() + fft.fft(x).abs().sum(), x)

    matches_cpu(gradient, torch.randn(3, 8, dtype=torch.float64, requires_grad=True))
