import gc


def collect_rarely():
    """What is loaded lives to the end, and scanning it for garbage takes a quarter of the time."""
    gc.freeze()
    gc.set_threshold(50_000)
