"""The Triton kernels compile to GPU code, which the interpreter alone would never show."""


def test_the_presets(compiled):
    for kernels in compiled([(gpu, name) for gpu in (80, 90) for name in ("pat_nano", "gha_nano")]):
        assert any(kernel.tensor_cores for kernel in kernels)
