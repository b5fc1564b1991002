import pytest
import torch

from ekiden.kernels.by_position import copy_cells_triton, read_cells, write_cells


@pytest.mark.parametrize("ahead", [-1, 0, 1])
@pytest.mark.parametrize("cell", [(), (5,), (1100,)])
def test_both_forms_copy_the_cells_of_a_ring_and_touch_no_other(device, cell, ahead):
    table = torch.randn(4, 3, *cell)
    rows, positions = torch.tensor([[2, 0, 3], [0, 2, 7]], dtype=torch.int32)
    places = [(2, ahead % 3), (0, (2 + ahead) % 3), (3, (1 + ahead) % 3)]
    on_device, cells = table.to(device, copy=True), torch.empty(3, *cell, device=device)
    where = rows.to(device), positions.to(device), ahead

    copy_cells_triton(on_device, *where, cells, writes=False)
    expected = torch.stack([table[place] for place in places])
    assert torch.equal(cells.cpu(), expected)
    assert torch.equal(read_cells(table, rows, positions, ahead), expected)

    negated = table.clone()
    for place in places:
        negated[place] *= -1
    copy_cells_triton(on_device, *where, -cells, writes=True)
    write_cells(table, rows, positions, -expected, ahead)
    assert torch.equal(on_device.cpu(), negated)
    assert torch.equal(table, negated)
