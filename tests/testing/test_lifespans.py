import asyncio

import pytest

from onbeat import current_run


@pytest.fixture
def story(app):
    told = []

    @app.lifespan
    def plain():
        told.append("open")
        yield {"number": told.count("open")}
        told.append("close")

    @app.lifespan
    async def awaited():
        await asyncio.sleep(0.01)
        yield {"loop": asyncio.get_running_loop()}
        await asyncio.sleep(0.01)

    @app.every("1h")
    async def work():
        assert current_run().resources["loop"] is asyncio.get_running_loop()
        told.append(f"run {current_run().resources['number']}")
        try:
            await asyncio.sleep(10)
        finally:
            told.append("end")

    return told


STORY = ["open", "run 1", "open", "end", "close", "run 2", "end", "close"]


def test_each_node_has_its_resources_from_its_first_run_to_its_last(harness, story):
    with harness(nodes=1) as cluster:
        cluster.advance("1h")
        cluster.add_node()
        cluster.stop("node-1")
        cluster.advance("1h")
    assert (story, cluster.errors) == (STORY, [])


def test_the_same_on_the_tests_own_loop(harness, story):
    async def test():
        async with harness(nodes=1) as cluster:
            await cluster.aadvance("1h")
            await cluster.aadd_node()
            await cluster.astop("node-1")
            await cluster.aadvance("1h")
        assert (story, cluster.errors) == (STORY, [])

    asyncio.run(test())


@pytest.mark.parametrize("on_own_loop", [False, True])
def test_a_failure_is_raised_and_the_other_nodes_close(app, harness, story, on_own_loop):
    @app.lifespan
    def scarce():
        if story.count("open") > 1:
            raise OSError("no more")
        yield

    async def enter():
        async with harness():
            pass

    with pytest.raises(OSError, match="no more"):
        asyncio.run(enter()) if on_own_loop else harness().__enter__()
    assert story == ["open", "open", "close", "close"]
    with harness(nodes=0) as cluster, pytest.raises(OSError, match="no more"):
        cluster.add_node()
    assert cluster.nodes == []


def test_use_in_a_harness_leaves_the_application_open_to_configure(app, harness):
    task = app.task(lambda: None, name="nothing")
    with harness(), app.lock("a"):
        task.enqueue().result()
    app.configure(store="memory://configured-after-a-harness")
    assert task.enqueue().status() == "pending"
