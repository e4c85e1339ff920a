from torch import nn

from plait.state.module import parameter_specs


def test_a_layer_is_an_element_of_an_outermost_list_of_modules():
    def block():
        return nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))})

    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(2, 2),
            "layers": nn.ModuleList([block(), block()]),
            "tower": nn.Sequential(nn.Linear(2, 2)),
            "fc1": nn.Linear(2, 2, bias=False),
        }
    )
    assert [spec.layer for spec in parameter_specs(model, ())] == [None, 0, 0, 1, 1, 2, 2, None]
    assert [spec.layer for spec in parameter_specs(model["layers"], ())] == [0, 0, 1, 1]
