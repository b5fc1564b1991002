import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from ekiden.engine.turns import Turns, make_seats


def test_two_busy_workers_alternate(tmp_path):
    order = []

    def work(seat):
        turns = Turns(seat)
        for _ in range(12):
            turns.begin_step()
            order.append(seat.row)
            time.sleep(0.03)
            turns.end_step()

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, make_seats(tmp_path / "board", 2)))
    assert max(len(list(run)) for _, run in groupby(order)) <= 2


def test_a_worker_waits_for_its_neighbours_step_but_not_for_ever(tmp_path):
    frozen, other = map(Turns, make_seats(tmp_path / "board", 2))
    frozen.begin_step()
    time.sleep(0.2)
    frozen.end_step()
    start = time.monotonic()
    frozen.begin_step()
    other.begin_step()
    assert time.monotonic() - start > 0.15
