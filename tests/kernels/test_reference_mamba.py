import torch
import torch.nn.functional as F

from plait_kernels.operands import Mamba
from plait_kernels.reference.mamba import scan


def test_chunked_scan_equals_the_recurrence():
    torch.manual_seed(0)
    tokens, heads, dim, size = 150, 4, 3, 5
    none = torch.empty(0)
    layer = Mamba(heads, dim, 2, size, none, none, none, (0, torch.inf), -torch.rand(heads), none)
    x, b, c = torch.randn(tokens, heads, dim), torch.randn(tokens, 2, size), torch.randn(tokens, 2, size)
    dt, state = F.softplus(torch.randn(tokens, heads)), torch.randn(heads, dim, size)
    got, last = scan(state, x, b, dt, c, layer)
    for t in range(tokens):
        b_t, c_t = b[t, [0, 0, 1, 1], None], c[t, [0, 0, 1, 1], None]
        state = (layer.a * dt[t]).exp()[:, None, None] * state + (dt[t, :, None] * x[t])[..., None] * b_t
        torch.testing.assert_close(got[t], (state * c_t).sum(-1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(last, state, atol=1e-4, rtol=1e-4)
