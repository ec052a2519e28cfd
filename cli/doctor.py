"""`graphattn doctor`."""

import platform
from importlib import metadata

from graphattn import __version__
from graphattn.cli.console import show, show_table

_EXTRAS = {
    "timm": "baselines and convert",
    "transformers": "convert",
    "onnx": "export",
    "tensorboard": "training curves",
}


def command() -> None:
    """Try each back end on this machine, and say why any cannot run."""
    import torch

    from graphattn.core.backends import triton
    from graphattn.core.tensors.devices import pick_device

    device = pick_device("auto")
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    show(f"graphattn {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    show(f"device: {device}{name}; {torch.get_num_threads()} CPU threads\n")
    rows = [(backend, trial(backend, str(device))) for backend in ("reference", "torch", "dgl")]
    rows += [("numba", trial("numba", "cpu")), ("triton", triton.status())]
    show_table(("back end", "here"), rows, "<<")
    show()
    extras = [(extra, _version(extra), purpose) for extra, purpose in _EXTRAS.items()]
    show_table(("extra", "here", "for"), extras, "<<<")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def trial(backend: str, device: str) -> str:
    """Run both hot paths, forward and backward, against `reference`."""
    import torch

    from graphattn import GraphAttention, TopK

    torch.manual_seed(0)
    x = torch.randn(2, 4, 5, 32, device=device, requires_grad=True)
    layers = (GraphAttention(32, 2, "octagon"), GraphAttention(32, 2, TopK(5), "gat"))
    for layer in layers:
        gradients: list[torch.Tensor] = []
        for layer.backend in ("reference", backend):
            try:
                gradients += torch.autograd.grad(layer.to(device)(x).square().sum(), x)
            except Exception as error:
                return f"no: {str(error).split('cannot run this call: ')[-1]}"
        if not torch.allclose(gradients[0], gradients[1], rtol=1e-3, atol=1e-4):
            return "no: it runs, but disagrees with reference"
    if backend == "numba":
        from graphattn.core.backends.numba.simd import WIDTH

        return f"works on cpu (Numba {_version(backend)}, {WIDTH} floats a vector)"
    return f"works on {device}" + (f" (DGL {_version(backend)})" if backend == "dgl" else "")
