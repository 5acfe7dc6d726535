"""These tests are of an installed libmla, or of the one in PYTHONPATH and MLA_LIBRARY."""

import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Also makes it PyTorch's default, and seeds it."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param
