import threading
from concurrent.futures import ThreadPoolExecutor

from streampack.catalog.prepared import writing_turn


def test_threads_of_one_process_prepare_in_turn(tmp_path):
    folder, is_waiting, order = str(tmp_path / "prepared" / "a"), threading.Event(), []

    def prepare():
        with writing_turn(folder, is_waiting.set):
            order.append("second")

    with ThreadPoolExecutor(1) as pool:
        with writing_turn(folder, lambda: order.append("waited")):
            second = pool.submit(prepare)
            is_waiting.wait()
            order.append("first")
        second.result()
    assert order == ["first", "second"]
