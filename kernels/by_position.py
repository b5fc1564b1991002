"""Read and write a table with a row for each sequence and a cell for each position, such as its tokens.

Positions wrap around, so a short row is a ring. Indexing in torch takes three to five launches for the same.
"""

import torch
import triton
import triton.language as tl

_MOST_VALUES = 1024


def read_cells(table: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, ahead: int = 0) -> torch.Tensor:
    """Return the cell of each row, `ahead` of its position."""
    if not table.is_cuda:
        return table[rows, (positions + ahead) % table.shape[1]]
    cells = table.new_empty(len(rows), *table.shape[2:])
    copy_cells_triton(table, rows, positions, ahead, cells, writes=False)
    return cells


def write_cells(
    table: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, cells: torch.Tensor, ahead: int = 0
) -> None:
    if table.is_cuda:
        copy_cells_triton(table, rows, positions, ahead, cells.contiguous(), writes=True)
    else:
        table[rows, (positions + ahead) % table.shape[1]] = cells


def copy_cells_triton(
    table: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, ahead: int, cells: torch.Tensor, writes: bool
) -> None:
    length, width = table.shape[1], table.stride(1)
    tile = min(triton.next_power_of_2(width), _MOST_VALUES)
    grid = len(rows), triton.cdiv(width, tile)
    _copy_cells[grid](table, rows, positions, cells, ahead % length, length, width, tile, writes)


@triton.jit(do_not_specialize=["ahead", "length"])
def _copy_cells(
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    ahead: int,
    length: int,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    index, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    cell = tl.load(rows + index).to(tl.int64) * length + (tl.load(positions + index) + ahead) % length
    source, target = table + cell * WIDTH + lane, cells + index * WIDTH + lane
    if WRITES:
        source, target = target, source
    tl.store(target, tl.load(source, lane < WIDTH), lane < WIDTH)
