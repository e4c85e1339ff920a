"""The CPU's two libraries for products, against float64."""

import pytest
import torch

from plait.ops import matmuls

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: torch.cat((x, x), 1)[:, : x.shape[1]],
}


@pytest.fixture
def by_onednn(monkeypatch):
    """Offers oneDNN on any processor, and lists the rows of each product that it takes."""
    rows, multiply = [], matmuls._by_onednn
    monkeypatch.setattr(matmuls, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmuls, "_SUMMED_AT_ONCE", 192 * 192)
    monkeypatch.setattr(matmuls, "_by_onednn", lambda left, right: rows.append(len(left)) or multiply(left, right))
    return rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("inner", [128, 129])
def test_products_are_exact_by_either_library(by_onednn, dtype, left_layout, right_layout, inner):
    torch.manual_seed(0)
    # Small whole numbers add up exactly in fp32, in any order. The total is too fine for 16 bits.
    left, right = (torch.randint(-40, 40, shape).to(dtype) for shape in ((256, inner), (inner, 192)))
    total, product = torch.randint(1 << 20, (256, 192)).float(), left.double() @ right.double()
    expected, left, right = total + product, LAYOUTS[left_layout](left), LAYOUTS[right_layout](right)
    assert torch.equal(matmuls.matmul(left, right), product.to(dtype))
    matmuls.add_matmul(total, left, right)
    assert torch.equal(total.double(), expected)
    assert by_onednn == ([256, 192, 64] if inner == 128 and right_layout != "with gaps" else [])


def test_onednn_rounds_as_fp32_does_wherever_its_operands_lie(by_onednn):
    torch.manual_seed(0)
    left, right = torch.randn(128, 256), torch.randn(256, 192)
    product = matmuls.matmul(left, right)
    torch.testing.assert_close(product.double(), left.double() @ right.double(), rtol=0, atol=1e-4)
    shifted = (torch.empty(x.numel() + 3)[3:].view_as(x).copy_(x) for x in (left, right))
    assert torch.equal(matmuls.matmul(*shifted), product)
    assert by_onednn == [128, 128]


def test_varying_lengths_give_onednn_few_shapes(by_onednn):
    layer, weight, taken = matmuls.Matmuls(), torch.zeros(192, 320), {}
    for tokens in range(0, 1100, 32):
        output, kept = layer.forward(torch.ones(tokens, 320), weight)
        layer.input_gradient(output, weight)
        layer.add_weight_gradient(torch.zeros_like(weight), output, kept)
        if by_onednn:
            taken[tokens] = by_onednn.copy()
            by_onednn.clear()
    assert taken == {tokens: [tokens, tokens, 64, 64, 64] for tokens in (128, 256, 512, 1024)}


@pytest.mark.parametrize("tracked", [0, 1])
def test_autograd_sees_a_product_of_round_sizes(by_onednn, tracked):
    operands = [torch.ones(128, 128), torch.ones(128, 128)]
    operands[tracked].requires_grad_()
    matmuls.matmul(*operands).sum().backward()
    assert torch.equal(operands[tracked].grad, torch.full((128, 128), 128.0))


def test_torchs_own_switch_turns_onednn_off(by_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert torch.equal(matmuls.matmul(*torch.ones(2, 128, 128)), torch.full((128, 128), 128.0))
    assert by_onednn == []
