"""The workspace that PyTorch keeps for cuBLAS in each thread."""

import functools

import torch

from fatwood._pytorch import current_stream_address, eager


def claim_backward_workspace(module: torch.nn.Module) -> None:
    """Comes before an eager step that is not to be repeated.

    Autograd's thread would otherwise cut its workspace out of the largest block that the step has freed, and
    all of that block would stay reserved for ever.
    """
    if (
        torch.is_grad_enabled()
        and torch.cuda.is_initialized()
        and not torch.cuda.is_current_stream_capturing()
    ):
        for device in {
            weight.device for weight in module.parameters() if weight.requires_grad and weight.is_cuda
        }:
            _claim(device, current_stream_address(device.index))


@functools.cache
def _claim(device: torch.device, _stream: int) -> None:
    def in_autograds_thread(gradient: torch.Tensor) -> None:
        gradient.new_zeros(1)  # A launch gives the thread its context, for want of which cuBLAS warns.
        torch.cuda.current_blas_handle()

    with eager.outside_modes():
        leaf = torch.empty(1, device=device, requires_grad=True)
        view = leaf.view(1)
        view.register_hook(in_autograds_thread)
        torch.autograd.grad(view, leaf, leaf.detach())
